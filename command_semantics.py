"""The command parser's last pass: what a step's clauses mean, given the caption in force.

A clause is a set of symbols about the legs or about the arms: {walk, left}, {not, wave}, {faster}.
Its verb must accept all its other symbols, so no word is dropped. A clause without a verb modifies
the caption in force.

Needs:  captions.py; command_lexicon.py and what it needs.
"""

from itertools import groupby

from captions import CAPTIONS, GAITS, GAITS_BY_SPEED, WALKING_GAITS, join_caption, split_caption
from command_lexicon import ARM_SYMBOLS, ARM_VERBS, COMPARATIVES, LEG_VERBS, NEGATIONS, Clause
from errors import InputError

SIDES = {"left", "right"}
DIRECTIONS = SIDES | {"forward", "backward", "sideways", "in_place", "other"}
SPEEDS = COMPARATIVES | {"slow", "fast", "normal", "maximum"}
HAND_MODIFIERS = SIDES | {"both", "one", "other", "up", "down", "low"}

# Any verb accepts these. A motion that has only one speed is done at that speed.
COMMON_MODIFIERS = SPEEDS | NEGATIONS | {"go", "keep", "also", "instead", "more"}
MODIFIERS = {
    "stand": {"up", "in_place"},
    "walk": DIRECTIONS | {"up"},
    "turn": SIDES | {"other", "in_place"},
    "march": {"in_place", "forward"},
    "sneak": {"forward", "down", "low"},
    "jog": {"forward"},
    "run": {"forward"},
    "squat": {"down", "low", "in_place"},
    "duck": {"down", "low", "in_place"},
    "jump": {"up", "in_place"},
    "kick": SIDES | {"foot", "other", "forward", "up"},
}
LOW_CAPTIONS = ["squat down", "get down", "crouch walk"]
HIGHER_CAPTIONS = {"get down": "squat down", "squat down": "stand", "crouch walk": "walk"}
# The first is what the verb means alone. "Keep VERBing" continues any of them.
VERB_CAPTIONS = {
    "stand": ["stand"],
    "walk": WALKING_GAITS,
    "turn": ["turn left", "turn right"],
    "march": ["march in place"],
    "sneak": ["crouch walk"],
    "jog": ["jog"],
    "run": ["run", "jog"],
    "squat": LOW_CAPTIONS,
    "duck": ["get down", "squat down", "crouch walk"],
    "jump": ["jump up"],
    "kick": ["kick", "kick left foot"],
}
# What a symbol means together with "walk": "walk in a circle", "walk in a crouch".
COMPOUND_VERBS = {
    "turn": "turn",
    "march": "march",
    "sneak": "sneak",
    "squat": "sneak",
    "duck": "sneak",
    "low": "sneak",
}
OPPOSITES = {
    "walk": "walk backward",
    "walk left": "walk right",
    "turn left": "turn right",
    "kick": "kick left foot",
}
OPPOSITES |= {second: first for first, second in OPPOSITES.items()}


def reject_unused_symbols(clause: Clause, verb: str, accepted: set[str]) -> None:
    if unused := clause - accepted - COMMON_MODIFIERS - {verb}:
        raise InputError(f"it cannot combine {verb!r} with {min(unused).replace('_', ' ')!r}")


# ---- The legs ------------------------------------------------------------------------------------


def shift_speed(gait: str, clause: Clause) -> str:
    """The next slower or faster gait. One that has a single speed, or is at a limit, stays."""
    if gait not in GAITS_BY_SPEED:
        return gait
    index = GAITS_BY_SPEED.index(gait) + (1 if clause & {"fast", "faster"} else -1)
    return GAITS_BY_SPEED[index] if 0 <= index < len(GAITS_BY_SPEED) else gait


def resolve_speed(verb: str, clause: Clause, legs: str) -> str:
    """The gait for "walk", "jog" or "run" with a speed."""
    if verb == "walk" and clause & {"slow", "fast"}:
        return "walk fast" if "fast" in clause else "walk slowly"
    if "normal" in clause or not clause & COMPARATIVES:
        return "jog" if "slow" in clause else verb
    start = legs if legs in VERB_CAPTIONS[verb] else verb
    if start != legs and legs in GAITS_BY_SPEED:
        is_speeding_up = GAITS_BY_SPEED.index(verb) > GAITS_BY_SPEED.index(legs)
        if is_speeding_up == ("faster" in clause):
            return verb  # "slow down to a walk"
    gait = shift_speed(start, clause)
    return "walk fast" if (verb, gait) == ("walk", "jog") else gait


def resolve_direction(verb: str, clause: Clause, legs: str) -> str:
    """The caption for "walk", "turn" or "kick" with a direction."""
    if "other" in clause and legs in OPPOSITES:
        clause = clause - {"backward"}  # "back the other way"
    directions = clause & {*SIDES, "backward"} or clause & DIRECTIONS  # "wrong way, go left"
    if len(directions) > 1 or (verb == "walk" and "forward" in clause):
        raise InputError("it moves in one direction at a time")
    match verb, directions.pop():
        case _, "other" if legs in OPPOSITES and legs in VERB_CAPTIONS[verb]:
            return OPPOSITES[legs]
        case _, "other":
            raise InputError(f"{legs!r} has no other side")
        case "kick", side:
            return "kick left foot" if side == "left" else "kick"
        case "turn", "in_place":
            return "turn left"
        case "walk", "in_place":
            return "march in place"
        case "walk", "sideways":
            return "walk left" if legs == "walk left" else "walk right"
        case _, direction:
            return f"{verb} {direction}"


def infer_leg_verb(clause: Clause, legs: str) -> str:
    """The verb that a clause without one implies: "left" in a turn is "turn left"."""
    names_side = bool(clause & {*SIDES, "other", "foot"})
    if names_side and legs in VERB_CAPTIONS["kick"] and "go" not in clause:
        return "kick"
    if names_side and legs in VERB_CAPTIONS["turn"]:
        return "turn"
    if clause & {"down", "low"}:
        return "sneak" if legs in WALKING_GAITS else "squat"
    if clause & {*DIRECTIONS, "go"}:
        return "walk"
    raise InputError(f"it cannot apply {min(clause)!r} to {legs!r}")


def find_leg_verb(clause: Clause, legs: str) -> str:
    """A clause's one verb. Raises InputError unless it accepts all the other symbols."""
    verbs = clause & LEG_VERBS or {infer_leg_verb(clause, legs)}
    if clause & {"also", "keep"} and legs in GAITS and verbs & {"squat", "duck", "jump", "kick"}:
        verbs.add("walk")
    if "walk" in verbs and (partners := clause & COMPOUND_VERBS.keys()):
        verbs = verbs - partners - {"walk"} | {COMPOUND_VERBS[partner] for partner in partners}
    if len(verbs) > 1:
        raise InputError('its legs do one thing at a time; join the actions with "then"')
    verb = verbs.pop()
    reject_unused_symbols(clause, verb, MODIFIERS[verb] | LEG_VERBS)
    return "walk" if verb == "march" and "forward" in clause else verb


def adjust_legs(clause: Clause, legs: str) -> str | None:
    """The result of a clause that only adjusts the speed or height in force, or else None."""
    if legs in GAITS_BY_SPEED:
        clause = clause - {"forward"} or {"go"}
    if legs in HIGHER_CAPTIONS and clause - COMMON_MODIFIERS - {"backward"} in ({"up"}, {"higher"}):
        return HIGHER_CAPTIONS[legs] if "higher" in clause else "stand"
    if not clause <= COMMON_MODIFIERS:
        return None
    if not clause & SPEEDS:  # "keep going", "again"
        return legs if legs in GAITS or clause & {"keep", "more", "not"} else None
    if legs in GAITS_BY_SPEED and "normal" in clause:
        return "walk"
    if legs in GAITS_BY_SPEED and "maximum" in clause:
        return "run" if "fast" in clause else "walk slowly"
    return shift_speed(legs, clause) if legs in GAITS else None


def resolve_legs(clause: Clause, legs: str) -> str:
    """The leg caption that a clause asks of a robot whose legs are doing `legs`."""
    if adjusted := adjust_legs(clause, legs):
        return adjusted
    verb = find_leg_verb(clause, legs)
    if verb in ("walk", "turn", "kick") and clause & DIRECTIONS - {"forward"}:
        return resolve_direction(verb, clause, legs)
    if "forward" in clause and legs not in GAITS_BY_SPEED:
        legs = "stand"  # the direction in force is not kept
    if verb in GAITS_BY_SPEED and clause & SPEEDS:
        return resolve_speed(verb, clause, legs)
    is_continued = verb in ("turn", "kick") or clause & {"keep", "also", "not"}
    if is_continued and legs in VERB_CAPTIONS[verb]:
        return legs
    if verb == "squat" and clause & {"low", "more"} and legs in ("squat down", "get down"):
        return "get down"
    return VERB_CAPTIONS[verb][0]


def is_full_stop(clause: Clause) -> bool:
    """Whether a clause stops the arms too: "stop" and "don't move", but not "stop walking"."""
    if "stop" in clause:
        return not clause & {*LEG_VERBS, "foot"}
    return "not" in clause and clause <= {"not", "go", "keep", "more"}


def plan_legs(clauses: list[Clause], legs: str) -> list[str]:
    """The leg captions that a step's leg clauses ask for, in order."""
    plan: list[str] = []
    is_ended = False
    for clause in clauses:
        if "stop" in clause:
            is_ended = True
            plan = ["stand"] if is_full_stop(clause) else []  # "stop running and walk": no pause
        elif "not" in clause:
            # An action is under way if asking for it would change nothing.
            is_ended |= not clause & SPEEDS and resolve_legs(clause, legs) == legs
        else:
            plan.append(resolve_legs(clause, plan[-1] if plan else legs))
    if not plan:
        return ["stand" if is_ended else legs]
    return [caption for caption, _ in groupby(plan)]  # "run, run!" is one step


# ---- The arms ------------------------------------------------------------------------------------


def get_arm_verb(arms: str) -> str:
    return arms.partition(" ")[0]


def get_hands(arms: str) -> set[str]:
    """The sides that an arm caption uses."""
    if "both" in arms:
        return set(SIDES)
    if "left" in arms:
        return {"left"}
    return {"right"} if arms else set()


def make_arm_caption(verb: str, hands: set[str]) -> str:
    if hands == {"right"}:
        return "wave" if verb == "wave" else "raise hand"
    if hands == {"left"}:
        return f"{verb} left hand"
    return f"{verb} both hands" if hands else ""


def resolve_arms(clause: Clause, arms: str) -> str:
    """The arm caption that a clause asks of a robot whose arms are doing `arms`."""
    active_verb = get_arm_verb(arms)
    active_hands = get_hands(arms)
    hands = set(SIDES) if "both" in clause else clause & SIDES
    if not hands and "other" in clause:
        if len(active_hands) != 1:
            raise InputError('"the other hand" needs exactly one hand in use')
        hands = SIDES - active_hands
    # "Raise your hand and wave" is a wave.
    verb = next((verb for verb in ("wave", "raise") if verb in clause), active_verb)

    is_lowering = bool(clause & {"down", "low"})
    if "stop" not in clause:
        reject_unused_symbols(clause, verb or "hand", ARM_SYMBOLS | HAND_MODIFIERS)
        if is_lowering and clause & ARM_VERBS:
            raise InputError(f"it cannot {verb} with its hands down")
    if "not" in clause and (is_lowering or verb != active_verb or clause & SPEEDS):
        return arms
    if is_lowering or clause & NEGATIONS:
        return make_arm_caption(active_verb, active_hands - (hands or SIDES))
    if not verb or clause == {"hand"}:
        raise InputError("its hands can only wave or be raised")
    if verb == "raise" and not (arms or hands or "hand" in clause):
        raise InputError("it can raise only its hands")
    if verb == active_verb and "also" in clause:
        hands |= active_hands
    if not hands and "one" not in clause and (verb == active_verb or "hand" not in clause):
        hands = active_hands
    return make_arm_caption(verb, hands or {"right"})


# ---- A step --------------------------------------------------------------------------------------


def is_about_arms(clause: Clause, legs: str, arms: str) -> bool:
    """Whether a clause names the arms, or can only refer to them: "the left one" in a wave."""
    if clause & ARM_SYMBOLS:
        return True
    if not arms or clause & {*LEG_VERBS, "go", "foot", "stop"}:
        return False
    if legs in LOW_CAPTIONS and clause & {"up", "down", "low"}:
        return False
    return bool(clause & HAND_MODIFIERS)


def is_absolute(clause: Clause, legs: str, arms: str) -> bool:
    """Whether a clause states a whole caption, so that "jog" ends a wave and "wave" ends a jog."""
    if clause & (NEGATIONS | COMPARATIVES | {"keep", "also", "other"}):
        return False
    if is_about_arms(clause, legs, arms):
        switches_hands = get_arm_verb(arms) in clause and clause & {*SIDES, "both", "one"}
        return bool(clause & ARM_VERBS) and not switches_hands
    return bool(clause & (LEG_VERBS | DIRECTIONS | {"go"})) and not clause <= {"go", *SPEEDS}


def interpret_step(clauses: list[Clause], active_caption: str) -> list[str]:
    """The captions that a step asks for, or none if it leaves `active_caption` as it is."""
    if active_caption not in CAPTIONS and all(clause & NEGATIONS for clause in clauses):
        return ["stand"]  # a custom motion may include what is negated
    legs, arms = split_caption(active_caption)
    if legs == "stand" and all(clause >= {"not", "stand"} for clause in clauses):
        raise InputError("say what it should do instead")
    is_stop = any("stop" in clause and not clause & ARM_SYMBOLS for clause in clauses)
    if is_stop:  # "stop, too fast" only stops
        clauses = [c for c in clauses if c & {*LEG_VERBS, *ARM_SYMBOLS, *NEGATIONS, "go"}]
    arm_clauses = [clause for clause in clauses if is_about_arms(clause, legs, arms)]
    leg_clauses = [clause for clause in clauses if clause not in arm_clauses]

    *earlier_legs, new_legs = plan_legs(leg_clauses, legs)
    has_full_stop = any(map(is_full_stop, leg_clauses))
    new_arms = "" if has_full_stop else arms
    for clause in arm_clauses:
        new_arms = resolve_arms(clause, new_arms if clause & NEGATIONS else new_arms or arms)

    # The limbs that a step does not mention come to rest, unless its clauses are relative.
    # "Back to X" and "X, not Y" are relative if they exchange one part of a combined caption.
    is_exchange = any(clause & {"instead", "not"} for clause in clauses)
    is_exchange &= legs != "stand" and arms != ""
    is_exchange &= join_caption(new_legs, new_arms) in set(CAPTIONS) - {active_caption, new_arms}
    absolute_clauses = [clause for clause in clauses if is_absolute(clause, legs, arms)]
    is_replacement = bool(absolute_clauses) and not is_exchange
    if not arm_clauses and is_replacement:
        new_arms = ""
    if not leg_clauses and is_replacement:
        new_legs = "stand"

    plan = [*earlier_legs, join_caption(new_legs, new_arms)]
    is_explicit = is_stop or has_full_stop or absolute_clauses
    return plan if is_explicit or plan != [active_caption] else []
