"""The command parser's second pass: from a sequence of symbols to steps and clauses.

Some symbols depend on their neighbors: `no` is an opener in "no, jump" and a negation in "no
jumping". CONTEXT_RULES resolves them by rewriting the sequence, held as a string with a space after
each symbol. What remains is split into steps at `then`, and each step into clauses.

Symbols that are not English words with their usual meaning:

    ing        follows an inflected verb        halt       a stop that takes no object: "freeze"
    filler     a function word or politeness    wait       a stop, or an opener before a request
    statement  "you are", "that was", "I'm"     mention    the next stop is quoted: "until I say"

Needs:  captions.py; command_lexicon.py and what it needs.
"""

import re
from typing import NamedTuple

from captions import split_caption
from command_lexicon import ARM_SYMBOLS, COMPARATIVES, LEG_VERBS, NEGATIONS, VERBS, Clause, Token

VERB = f"(?:{'|'.join(sorted(VERBS))})"
LEG_VERB = f"(?:{'|'.join(sorted(LEG_VERBS))})"
GAIT = "(?:go|walk|jog|run)"
NEGATED_GAIT = f"(?:not (?:{GAIT} (?:ing )?)?|stop {GAIT} ing )"
REQUEST = rf"(?:{VERB}|go|keep|hand|left|right|other|both|forward|backward|slow\w*|fast\w*|low)"
COMMAND_START = f"(?:{VERB}|go|keep|stop|halt|hand|phrase|slower|faster|slow|fast|speed)"
COMPLAINT = "(?:slower|faster|higher|other|keep|halt|stop(?! ing)) "
CLAUSE_START = "(?:^|(?<=comma )|(?<=and )|(?<=then )|(?<=correction ))"
IN_CLAUSE = r"(?:(?!comma|then|correction)\w+ )"  # any one symbol of the same clause
IN_STEP = r"(?:(?!then)\w+ )"

# (a command that needs the rule, pattern, replacement), applied in order.
CONTEXT_RULES = [
    # Openers and remarks
    ("nice jump", rf"{CLAUSE_START}praise {VERB}(?: ing)?(?= comma| $)", ""),
    ("hi, could you please", r"filler|remark|praise", ""),
    ("no jumping", r"no (?=\w+ ing|go |hand )", "not"),
    ("no, jump", r"no", "correction"),
    ("don't not walk", r"not not", "unsupported"),
    ("right, walk", rf"^(?:correction |comma )*right (?:comma |then )*(?={COMMAND_START})", ""),
    # Speed and height
    ("speed it up", r"(?:up|raise|more) speed|(?:speed|fast) (?:ing )?up|more fast", "faster"),
    ("slow down", r"(?:down|low|less) speed|(?:speed|slow) (?:ing )?down|more slow", "slower"),
    ("hold this pace", r"hold speed", "keep"),
    ("at a slow pace", r"speed", ""),
    ("don't run so fast",
     rf"{NEGATED_GAIT}(?:too|so) fast|not (?:{GAIT} )?fast", "comma slower"),
    ("stop walking so slowly", rf"{NEGATED_GAIT}(?:too|so) slow", "comma faster"),
    ("too fast", r"(?:too|so|less) fast", "slower"),
    ("too slow", r"(?:too|so|less) slow", "faster"),
    ("not so low", r"(?:not (?:go |squat )?)?(?:too|so) low", "higher"),
    ("not so low, just squat", rf"higher (?:comma )+(?={VERB})", ""),
    ("wave too", r"too", "also"),
    ("so walk", r"so", ""),
    ("drop to a walk", rf"(?:up|down) (?=(?:instead )?{GAIT} )", "instead"),
    # Negations
    ("don't run or jump", rf"(not {IN_CLAUSE}+?)(?:or|and(?= {VERB}))", r"\1 comma not"),
    ("stop walking and waving",
     rf"(stop \w+ ing {IN_CLAUSE}*?)(?:and|or) (?={VERB} ing)", r"\1 comma stop"),
    ("you're not stopping", r"statement (?:still )?not stop ing", "stop"),
    ("don't stop", r"not (?:stop|halt|wait|hold)", "keep"),
    ("not one more step", r"not more (?:walk|go)", "stop"),
    ("stop standing", r"stop stand ing", "not stand"),
    ("that's plenty", rf"{CLAUSE_START}(?:statement )?end(?= {VERB}| comma| $)", "stop"),
    # A statement only describes, unless it has a complaint.
    ("you're going too fast", rf"statement {IN_CLAUSE}*?(?={COMPLAINT})", ""),
    ("turn left, there's a door", rf"(?<=\w )comma statement {IN_CLAUSE}*", ""),
    ("I'm bored, jump", rf"statement (?!(?:unknown )+$){IN_CLAUSE}*|statement", ""),
    # Words that are a stop only in some contexts
    ("slower still", r"(slower|faster|higher) still", r"\1"),
    ("keep your arms still", r"(?:keep |hold )?(hand (?:\w+ )?)still", r"stop \1"),
    ("keep still", rf"(?:stand|hold|keep) (?:ing )?still|still(?! {REQUEST})", "halt"),
    ("still too fast", r"still", ""),
    ("hold up your left hand", r"hold (?:ing )?(?=(?:up )?hand)", ""),
    ("hold up, go left", r"hold up", "wait"),
    ("stay low", rf"hold (?:ing )?(?={REQUEST}|down|unknown)", "keep"),
    ("rest your arms", r"wait hand", "down hand"),
    ("wait, go left",
     rf"wait (?!and|(?:comma )?then|.*(?:unknown|unsupported|mention))(?=.*{REQUEST})",
     "correction"),
    ("stop, no, keep going",
     r"(?:stop|halt) (?:comma )*correction (?:comma |correction )*keep", "keep"),
    # Unlike "stop waving", these have no object.
    ("freeze", r"halt|wait|stop(?= (?:wave|raise) (?!ing))", "stop comma"),
    # The order of steps
    ("before you jump, squat", r"^before (.+?) comma (.+)", r"\2 then \1"),
    ("after you wave, walk", r"^after (.+?) comma", r"\1 then"),
    ("jump after you squat", rf"(?:^|(?<=then ))({IN_STEP}+)after ({IN_STEP}+)", r"\2 then \1"),
    ("squat before you jump", r"before|after", "then"),
    ("first squat, then jump", r"first(?= .*then)", ""),
    ("walk and stop",
     rf"({CLAUSE_START}{LEG_VERB} {IN_CLAUSE}*)(?:comma )?and stop", r"\1 then stop"),
    # Words that only lead up to a verb
    ("and wave", r"^(?:comma )*and (?=wave|raise|hand)", "also"),
    ("get up and walk", rf"(?<!not )stand (?:comma |and )+(?:keep )?(?={LEG_VERB}|go)", ""),
    ("go wave", rf"go (?:ing )?(?={VERB}|hand|instead {VERB})", ""),
    ("walking", r"ing", ""),
]  # fmt: skip


class Step(NamedTuple):
    symbols: str
    is_correction: bool  # it replaces the step before it: "walk, no, run"


def apply_context_rules(tokens: list[Token], active_caption: str) -> str:
    """The tokens' symbols, with those that depend on their context resolved."""
    symbols = [symbol for token in tokens for symbol in token.symbols]
    for _, pattern, replacement in CONTEXT_RULES:
        text = "".join(f"{symbol} " for symbol in symbols)
        symbols = re.sub(rf"\b(?:{pattern})(?:\b|$)", f" {replacement} ", text).split()
    text = " ".join(symbols)

    # "Hold it" continues a static pose, and stops anything else.
    legs, arms = split_caption(active_caption)
    is_static = legs in ("squat down", "get down") or (legs == "stand" and "raise" in arms)
    is_static |= re.search(r"(squat|duck) .*hold", text) is not None
    return text.replace("hold", "keep" if is_static else "stop comma")


def split_steps(symbols: str) -> list[Step]:
    """The steps that have at least one clause."""
    parts = ["then", *re.split(r"\b(then|correction)\b", symbols)]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [
        Step(step, separator == "correction") for separator, step in pairs if split_clauses(step)
    ]


def can_share_clause(first: Clause, second: Clause) -> bool:
    """Whether two adjacent groups of symbols may describe one action."""
    if second & NEGATIONS:  # "walk don't run"
        return first <= {"also", "instead", "keep", "more"}
    if first & NEGATIONS and first & {*VERBS, "go"} and second & {*VERBS, "keep"}:
        return False  # "don't run walk"
    symbols = first | second
    return not (symbols & {*LEG_VERBS, "go", "forward", "backward"} and symbols & ARM_SYMBOLS)


def continues_clause(first: Clause, second: Clause) -> bool:
    """Whether what follows a comma or "and" belongs to the clause before: "walk, but slowly"."""
    symbols = first | second
    if symbols & NEGATIONS or not can_share_clause(first, second):
        return False
    if symbols & ARM_SYMBOLS:
        actions = {*VERBS, "down", "low"}
        return not (first & actions and second & actions) and not symbols & COMPARATIVES
    is_simultaneous = "also" in symbols or symbols & VERBS in ({"walk", "squat"}, {"walk", "duck"})
    actions = {*VERBS, "go"}
    return is_simultaneous or not (first & actions and second & actions)


def split_clauses(step: str) -> list[Clause]:
    """A step's clauses. One ends at a separator, or at a symbol that cannot belong to it."""
    groups: list[Clause] = [set()]
    for symbol in step.split():
        if symbol in ("comma", "and"):
            groups.append(set())
        elif can_share_clause(groups[-1], {symbol}):
            groups[-1].add(symbol)
        else:
            groups.append({symbol})

    clauses: list[Clause] = []
    for group in filter(None, groups):
        if {"hand", "up"} <= group and not group & {"wave", "down"}:
            group.add("raise")
        if clauses and continues_clause(clauses[-1], group):
            clauses[-1] |= group
        else:
            clauses.append(group)
    return clauses


def find_immediate_stops(symbols: str) -> list[Clause]:
    """The clauses that ask to stop now: not after an action, and not "until I say stop"."""
    symbols = re.sub(rf"(\b(?:{VERB}|phrase\d+)\b.*?) then .*", r"\1", symbols)
    symbols = re.sub(r"\b(?:then|correction|mention stop)\b", "comma", symbols)
    symbols = re.sub(
        rf"{CLAUSE_START}stand(?= comma|$)|not go(?= unknown| comma|$)", "stop", symbols
    )
    return [clause for clause in split_clauses(symbols) if "stop" in clause]
