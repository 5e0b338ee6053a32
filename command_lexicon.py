"""The command parser's first pass: from words to the symbols of a small grammar.

"Please stroll quicker" is `filler walk faster`. The lexicon in data/phrases.json maps each word or
idiom to symbols ("a/b c" there stands for "a c" and "b c"). A word that it lacks is `unknown`,
unless the sentence encoder finds that the whole clause is a close paraphrase of a stored example.

Needs:  file_io.py, sentence_encoder.py and what they need; data/phrases.json.
"""

import json
import re
from functools import cache
from itertools import groupby, product
from string import ascii_lowercase
from typing import NamedTuple, TypedDict

from torch import Tensor

from errors import InputError
from file_io import DATA_DIRECTORY
from sentence_encoder import embed_sentences

LEG_VERBS = {"stand", "squat", "duck", "jump", "kick"}
LEG_VERBS |= {"walk", "turn", "march", "sneak", "jog", "run"}
ARM_VERBS = {"wave", "raise"}
VERBS = LEG_VERBS | ARM_VERBS
ARM_SYMBOLS = ARM_VERBS | {"hand"}
COMPARATIVES = {"slower", "faster"}
NEGATIONS = {"not", "stop"}
INFLECTING_SYMBOLS = VERBS | {"go", "stop", "halt", "hold", "keep", "slow", "fast", "speed", "low"}
CLAUSE_SEPARATORS = {"comma", "and", "or", "then", "before", "after"}
MAX_IDIOM_LENGTH = 5  # words
KEYBOARD_ROWS = "qwertyuiop asdfghjkl zxcvbnm"
MAX_SHORT_WORD_LENGTH = 6
MIN_PARAPHRASE_SIMILARITY = 0.7  # cosine similarity to the nearest example

type Clause = set[str]  # the symbols that describe one action


class PhraseData(TypedDict):
    """The content of data/phrases.json."""

    lexicon: dict[str, str]  # symbols -> their words and idioms
    spell_checked: str  # the words whose typos are corrected
    examples: dict[str, list[str]]  # a symbol, or "refused" -> clauses that mean it
    evaluation: dict[str, dict[str, str]]  # kind -> command -> caption, or "refused"


class Token(NamedTuple):
    text: str  # a word, an idiom or a punctuation mark
    symbols: list[str]


@cache
def load_phrase_data() -> PhraseData:
    return json.loads((DATA_DIRECTORY / "phrases.json").read_text("utf-8"))


@cache
def load_lexicon() -> dict[tuple[str, ...], list[str]]:
    """The symbols of each sequence of words."""
    lexicon: dict[tuple[str, ...], list[str]] = {(",",): ["comma"]}
    for symbols, idioms in load_phrase_data()["lexicon"].items():
        for idiom in idioms.split(", "):
            alternatives = [word.split("/") for word in idiom.split()]
            lexicon |= dict.fromkeys(product(*alternatives), symbols.split())
    return lexicon


def find_symbols(words: list[str]) -> list[str]:
    """The symbols of an idiom, or none. An inflected verb is followed by the symbol `ing`."""
    lexicon = load_lexicon()
    if tuple(words) in lexicon:
        return lexicon[tuple(words)]
    root = re.sub(r"(ing|ed|es|s)$", "", words[0])
    if root != words[0]:
        for stem in (root + "e", root, re.sub(r"(.)\1$", r"\1", root)):  # waving, walks, hopped
            symbols = lexicon.get((stem, *words[1:]), [])
            if symbols and symbols[0] in INFLECTING_SYMBOLS:
                return [symbols[0], "ing", *symbols[1:]]
    return []


# ---- Typos ---------------------------------------------------------------------------------------


def generate_typos(word: str) -> set[str]:
    """Spellings at edit distance 1: a substitution, an insertion, a deletion or a transposition.

    In a short word, a wrong letter must be a neighboring key, or "shop" would be read as "stop".
    """
    typos = {word[1] + word[0] + word[2:]}
    for index in range(1, len(word)):
        head, letter, tail = word[:index], word[index], word[index + 1 :]
        key_index = KEYBOARD_ROWS.index(letter)
        neighbors = KEYBOARD_ROWS[max(key_index - 1, 0) : key_index + 2]
        substitutes = ascii_lowercase if len(word) > MAX_SHORT_WORD_LENGTH else neighbors
        typos |= {head + substitute + tail for substitute in substitutes}
        typos |= {head + letter + extra + tail for extra in substitutes}
        typos |= {head + extra + letter + tail for extra in substitutes}
        typos |= {head + tail, head + tail[:1] + letter + tail[1:]}
    return typos


@cache
def load_spellings() -> dict[str, str]:
    """The right spelling of each typo. A word of the lexicon is its own spelling."""
    checked_words = load_phrase_data()["spell_checked"].split()
    spellings = {typo: word for word in reversed(checked_words) for typo in generate_typos(word)}
    return spellings | {word: word for idiom in load_lexicon() for word in idiom}


def correct_spelling(word: str) -> str:
    if find_symbols([word]):
        return word
    without_repeats = re.sub(r"(.)\1+", r"\1", word)  # "stoooop"
    return load_spellings().get(word) or load_spellings().get(without_repeats, word)


def scan_tokens(text: str) -> list[Token]:
    """Split normalized text into tokens. The longest idiom wins."""
    text = re.sub(r"[,;:.!?()–—]|\s-+\s|--", " , ", text.replace("'", "").replace("&", " and "))
    words = [correct_spelling(word) for word in re.findall(r"[^\W_]+|,", text)]
    tokens = []
    while words:
        idiom = words[:MAX_IDIOM_LENGTH]
        while len(idiom) > 1 and not find_symbols(idiom):
            idiom.pop()
        # A number, or a word in another alphabet, cannot be part of a paraphrase.
        default = "unknown" if re.fullmatch("[a-z]+", words[0]) else "unsupported"
        tokens.append(Token(" ".join(idiom), find_symbols(idiom) or [default]))
        del words[: len(idiom)]
    return tokens


# ---- Paraphrases ---------------------------------------------------------------------------------


@cache
def embed_examples(model_name: str) -> dict[str, Tensor]:
    examples = load_phrase_data()["examples"]
    return {symbol: embed_sentences(clauses, model_name) for symbol, clauses in examples.items()}


def classify_paraphrase(clause: str, model_name: str) -> str:
    """The symbol of the nearest example, or "refused" if none is close."""
    embedding = embed_sentences([clause], model_name)[0]
    similarity, symbol = max(
        ((examples @ embedding).max().item(), symbol)
        for symbol, examples in embed_examples(model_name).items()
    )
    return symbol if similarity >= MIN_PARAPHRASE_SIMILARITY else "refused"


def resolve_unknown_words(tokens: list[Token], model_name: str) -> list[Token]:
    """Replace the unknown words of each clause that is a paraphrase, or raise InputError.

    The encoder supplies at most a verb. It confuses sides, speeds and negations.
    """
    resolved = []
    for _, group in groupby(tokens, lambda token: token.symbols[-1] in CLAUSE_SEPARATORS):
        clause = list(group)
        unknown_words = [token.text for token in clause if token.symbols == ["unknown"]]
        if not unknown_words:
            resolved += clause
            continue
        reason = f"unknown word {unknown_words[0][:30]!r}"
        try:
            meaning = classify_paraphrase(" ".join(token.text for token in clause), model_name)
        except InputError as error:
            raise InputError(f"{reason}, and {error}") from error
        symbols = {symbol for token in clause for symbol in token.symbols}
        if meaning == "refused" or symbols & VERBS - {meaning} or "not" in symbols:
            raise InputError(reason)
        resolved.append(Token("", [] if meaning in symbols else [meaning]))
        resolved += [token for token in clause if token.symbols != ["unknown"]]
    return resolved
