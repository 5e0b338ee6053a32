"""Sentence embeddings from a pretrained sentence-transformers model, loaded on first use.

Shapes: N sentences, W embedding width.
Needs:  torch, the [text] extra; errors.py.
"""

from collections.abc import Sequence
from functools import cache
from threading import Lock
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from errors import InputError, import_optional

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

MODEL_LOCK = Lock()  # web_ui.py parses in threads, which must not each load the model


@cache
def load_sentence_encoder(model_name: str) -> SentenceTransformer:
    """Load a model from a directory or the Hugging Face Hub."""
    library = import_optional("sentence_transformers", "text")
    try:
        return library.SentenceTransformer(model_name, device="cpu")
    except Exception as error:  # the Hub's and the network's errors share no base class
        raise InputError(f"{model_name} could not be loaded ({error!s:.120})") from error


def embed_sentences(sentences: Sequence[str], model_name: str) -> Tensor:
    """Unit embeddings (N, W)."""
    with MODEL_LOCK:
        model = load_sentence_encoder(model_name)
        return torch.tensor(model.encode(list(sentences), normalize_embeddings=True))
