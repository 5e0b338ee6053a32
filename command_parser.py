"""From a typed command to the captions that it means, given the caption in force.

A sentence encoder puts "stop jogging" next to "jog", and "left hand" next to "right hand". So a
small grammar reads the command, in three passes:

    command_lexicon.py     words to symbols      "don't run so fast" -> not run so fast
    command_grammar.py     symbols to clauses    not run so fast     -> {slower}
    command_semantics.py   clauses to captions   {slower}, in a run  -> "jog"

A command is obeyed only if every word is accounted for. The one exception is a request to stop,
which is obeyed whatever surrounds it.

Needs:  command_grammar.py, command_semantics.py, text_encoder.py and what they need.
        Paraphrases with unknown words take the [text] extra.
"""

import re
from difflib import SequenceMatcher

from captions import CAPTIONS, normalize_text, split_caption
from command_grammar import apply_context_rules, find_immediate_stops, split_clauses, split_steps
from command_lexicon import ARM_SYMBOLS, Token, load_phrase_data, resolve_unknown_words, scan_tokens
from command_semantics import interpret_step
from errors import InputError
from text_encoder import TextEncoder

MAX_COMMAND_LENGTH = 500  # characters
MAX_STEP_COUNT = 8
DEFAULT_SUGGESTIONS = ["stand", "walk", "jog", "squat down", "jump up", "wave", "kick"]
UNUSABLE_SYMBOLS = {"unknown", "unsupported", "mention"}
SYNONYM_SIMILARITY = 0.9  # cosine similarity of two phrases' latents


class CommandParseError(InputError):
    """A refused command. The message has the reason and a suggestion."""


def get_canonical_phrase(phrase: str, text_encoder: TextEncoder) -> str:
    """The caption of which a custom phrase is a synonym, or else that phrase."""
    if phrase in CAPTIONS:
        return phrase
    latent = text_encoder.encode_phrase(phrase)
    similarities = dict(zip(text_encoder.phrases, text_encoder() @ latent, strict=True))
    synonyms = [name for name in CAPTIONS if similarities.get(name, 0) > SYNONYM_SIMILARITY]
    return synonyms[0] if synonyms else phrase


def scan_command(text: str, phrases: tuple[str, ...]) -> list[Token]:
    """A command's tokens. A step that is exactly phrases[7] is one token, `phrase7`."""
    tokens = []
    for step in [text] if text in phrases else re.split(r"\b((?:and )?then)\b", text):
        step_tokens = scan_tokens(step)
        phrase = step.strip(" ,.")
        is_stop = [token.symbols for token in step_tokens] in ([["stop"]], [["halt"]])
        if phrase in phrases and not is_stop:
            step_tokens = [Token(phrase, [f"phrase{phrases.index(phrase)}"])]
        tokens += step_tokens
    return tokens


def plan_stop(symbols: str, active_caption: str) -> list[str]:
    """The plan for a request to stop now, ignoring all other words. Empty if there is none."""
    stops = find_immediate_stops(symbols)
    if not stops:
        return []
    legs, _ = split_caption(active_caption)
    is_arms_only = active_caption in CAPTIONS and all(clause & ARM_SYMBOLS for clause in stops)
    return [legs if is_arms_only else "stand"]


def plan_steps(symbols: str, active_caption: str, text_encoder: TextEncoder) -> list[str]:
    """The captions of all steps. A correction is relative to the step that it replaces."""
    steps = split_steps(symbols)
    if not steps:
        raise InputError("it contains no command, so nothing changes")
    plan: list[str] = []
    step_start = 0  # the index in `plan` of the latest step's first caption
    for index, step in enumerate(steps):
        if match := re.search(r"phrase(\d+)", step.symbols):
            captions = [get_canonical_phrase(text_encoder.phrases[int(match[1])], text_encoder)]
        else:
            captions = interpret_step(split_clauses(step.symbols), [active_caption, *plan][-1])
        if captions and step.is_correction:
            del plan[step_start:]
        elif captions and index > 0 and not plan:
            plan = [active_caption]  # "keep going, then stop"
        step_start = len(plan)
        plan += captions

    if len(plan) > MAX_STEP_COUNT:
        raise InputError(f"it has {len(plan)} steps, and the limit is {MAX_STEP_COUNT}")
    for caption in plan:
        if caption not in text_encoder.phrases:
            raise InputError(f"the policy has not learned {caption!r}")
    return plan


def suggest_commands(tokens: list[Token], phrases: tuple[str, ...]) -> list[str]:
    """The phrase nearest to a refused command, or some basic ones if none shares a word with it."""
    text = " ".join(token.text for token in tokens)
    words = {*text.split(), *(symbol for token in tokens for symbol in token.symbols)}

    def score_phrase(phrase: str) -> tuple[int, float]:
        phrase_words = set(phrase.split())
        word_score = len(phrase_words & words) - len(phrase_words - words)
        return word_score, SequenceMatcher(a=text, b=phrase).ratio()

    content_words = words - {"and", "in", "up", "down", "get"}
    if related := [phrase for phrase in phrases if content_words.intersection(phrase.split())]:
        return [max(related, key=score_phrase)]
    return [phrase for phrase in DEFAULT_SUGGESTIONS if phrase in phrases]


def parse_command(command: str, active_caption: str, text_encoder: TextEncoder) -> list[str]:
    """The captions that a command asks of a robot that is doing `active_caption`, in order.

    An empty list means no change, and a stop never gives one. Raises CommandParseError.
    """
    text = normalize_text(command)
    tokens = scan_command(text, text_encoder.phrases)
    symbols = apply_context_rules(tokens, active_caption)
    stop_plan = plan_stop(symbols, active_caption)
    try:
        if len(text) > MAX_COMMAND_LENGTH:
            raise InputError(f"it has over {MAX_COMMAND_LENGTH} characters")
        # A stop does not wait for the sentence encoder, which may have to be downloaded.
        if "unknown" in symbols and "unsupported" not in symbols and not stop_plan:
            resolved_tokens = resolve_unknown_words(tokens, text_encoder.sentence_encoder)
            symbols = apply_context_rules(resolved_tokens, active_caption)
        for token in tokens:
            if UNUSABLE_SYMBOLS.intersection(token.symbols, symbols.split()):
                raise InputError(f"{token.text[:30]!r} is not part of any command")
        return plan_steps(symbols, active_caption, text_encoder)
    except InputError as reason:
        if stop_plan:
            return stop_plan
        suggestions = ", ".join(suggest_commands(tokens, text_encoder.phrases))
        raise CommandParseError(f"refused {text[:60]!r}: {reason}. Try: {suggestions}") from None


def parse_single_caption(command: str, text_encoder: TextEncoder) -> str:
    """The caption that a command of one step asks of a standing robot."""
    caption, *later_captions = parse_command(command, "stand", text_encoder) or ["stand"]
    if later_captions:
        raise CommandParseError(f"{command[:60]!r} is a sequence; expected one action")
    return caption


def load_evaluation_commands() -> dict[str, dict[str, str]]:
    """Model-written commands for a standing robot: kind -> command -> caption, or "refused"."""
    return load_phrase_data()["evaluation"]
