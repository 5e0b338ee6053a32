"""The captions of PredActor's motions: everything that the robot can be commanded to do.

A caption has a part for the legs, a part for the arms, or both: "jog and wave left hand".
A hand or foot whose side is not named is the right one.

Needs:  nothing.
"""

import unicodedata

WALKING_GAITS = [
    "walk",
    "walk slowly",
    "walk fast",
    "walk backward",
    "walk left",
    "walk right",
    "turn left",
    "turn right",
    "march in place",
    "crouch walk",
]
GAITS = [*WALKING_GAITS, "jog", "run"]
GAITS_BY_SPEED = ["walk slowly", "walk", "walk fast", "jog", "run"]
LEG_CAPTIONS = ["stand", *GAITS, "squat down", "get down", "jump up", "kick", "kick left foot"]
ARM_CAPTIONS = [
    "raise hand",
    "raise left hand",
    "raise both hands",
    "wave",
    "wave left hand",
    "wave both hands",
]
# An arm caption alone implies "stand". It can also be combined with any of these.
COMBINABLE_LEG_CAPTIONS = ["walk", "walk slowly", "walk fast", "jog", "squat down"]
CAPTIONS = [
    *LEG_CAPTIONS,
    *ARM_CAPTIONS,
    *(f"{legs} and {arms}" for legs in COMBINABLE_LEG_CAPTIONS for arms in ARM_CAPTIONS),
]


def split_caption(caption: str) -> tuple[str, str]:
    """The leg caption and the arm caption, which is "" if the arms are at rest."""
    if caption in ARM_CAPTIONS:
        return "stand", caption
    legs, _, arms = caption.partition(" and ")
    return (legs, arms) if arms in ARM_CAPTIONS else (caption, "")


def join_caption(legs: str, arms: str) -> str:
    """The inverse of split_caption()."""
    if legs == "stand" and arms:
        return arms
    return f"{legs} and {arms}" if arms else legs


def normalize_text(text: str) -> str:
    """Lowercase text with single spaces and no sentence punctuation at either end."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    return " ".join(text.split()).strip(".!? ")
