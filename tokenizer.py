"""A word-level tokenizer. It stands where π0 has PaliGemma's SentencePiece model.

Shapes: N prompts, L tokens in the longest prompt.
Needs:  numpy; errors.py.
"""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from errors import InputError

MAX_PROMPT_LENGTH = 48  # words; openpi's max_token_len for π0
PADDING_ID = 0


def split_words(prompt: str) -> list[str]:
    """A prompt's words, in lower case and without punctuation."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", prompt).casefold())
    if not 0 < len(words) <= MAX_PROMPT_LENGTH:
        raise InputError(
            f"the prompt {prompt[:60]!r} has {len(words)} words; expected 1 to {MAX_PROMPT_LENGTH}"
        )
    return words


def build_vocabulary(prompts: Iterable[str]) -> tuple[str, ...]:
    """The distinct words of the prompts, sorted."""
    return tuple(sorted({word for prompt in set(prompts) for word in split_words(prompt)}))


def require_known_words(
    prompts: Collection[str], vocabulary: Sequence[str], training_prompts: Sequence[str] = ()
) -> None:
    """Raise InputError for words outside the vocabulary, with the nearest training prompt."""
    unknown_words = set(build_vocabulary(prompts)) - set(vocabulary)
    if not unknown_words:
        return
    message = f"unknown words: {', '.join(sorted(unknown_words))}"
    if not training_prompts:
        raise InputError(f"{message}. The vocabulary is: {' '.join(vocabulary)}")
    prompt = next(prompt for prompt in prompts if unknown_words.intersection(split_words(prompt)))
    originals = {" ".join(split_words(original)): original for original in training_prompts}
    (nearest,) = difflib.get_close_matches(" ".join(split_words(prompt)), originals, n=1, cutoff=0)
    raise InputError(f"{message}. The nearest training prompt is {originals[nearest]!r}")


def encode_prompts(
    prompts: Collection[str], vocabulary: Sequence[str], training_prompts: Sequence[str] = ()
) -> np.ndarray:
    """Token ids (N, L): 1 + each word's index in the vocabulary, and then PADDING_ID."""
    require_known_words(prompts, vocabulary, training_prompts)
    word_ids = {word: index + 1 for index, word in enumerate(vocabulary)}
    encoded = {prompt: [word_ids[word] for word in split_words(prompt)] for prompt in set(prompts)}
    length = max(map(len, encoded.values()))
    padded = {prompt: ids + [PADDING_ID] * (length - len(ids)) for prompt, ids in encoded.items()}
    return np.array([padded[prompt] for prompt in prompts], np.int64)
