"""PredActor's text encoder: one unit latent for each phrase of a fixed vocabulary.

A phrase is a caption that the policy was trained on. Its frozen sentence embedding is stored here,
so inference downloads nothing. motion_clip.py trains the projection, and the policy holds a copy,
so a command has the same latent as its training labels. command_parser.py maps text to phrases.

Shapes: K phrases.
Needs:  torch; errors.py.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from errors import InputError

DEFAULT_SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LATENT_DIM = 512  # as in CLIP, which the paper uses
ALIGNMENT_TEMPERATURE = 0.01  # low enough that the softmax is almost an argmax


class TextEncoder(nn.Module):
    """A linear projection of frozen sentence embeddings into the motion-text latent space."""

    sentence_embeddings: Tensor

    def __init__(self, phrases: Sequence[str], sentence_encoder: str, sentence_dim: int) -> None:
        super().__init__()
        self.phrases = tuple(phrases)
        self.sentence_encoder = sentence_encoder  # the model that produced the embeddings
        self.register_buffer("sentence_embeddings", torch.zeros(len(phrases), sentence_dim))
        self.projection = nn.Linear(sentence_dim, LATENT_DIM, bias=False)

    def forward(self) -> Tensor:
        """The unit latents (K, 512) of all phrases."""
        return F.normalize(self.projection(self.sentence_embeddings).float(), dim=-1)

    def align_latents(self, latents: Tensor) -> Tensor:
        """Replace latents (..., 512) by a softmax-weighted mean of the nearest phrase latents."""
        phrase_latents = self()
        weights = (latents @ phrase_latents.T / ALIGNMENT_TEMPERATURE).softmax(-1)  # (..., K)
        return F.normalize(weights @ phrase_latents, dim=-1)

    @torch.no_grad()
    def encode_phrase(self, phrase: str) -> Tensor:
        """The latent (512,) of one of self.phrases, aligned as the training labels are."""
        if phrase not in self.phrases:
            raise InputError(f"phrase {phrase[:60]!r} is not in config.phrases")
        return self.align_latents(self()[self.phrases.index(phrase)])
