"""Captions for a user's motion clips: from a file's name, or from BABEL's annotations of AMASS.

Shapes: F frames at 50 Hz.
Needs:  captions.py, errors.py; g1_state.py and what it needs.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from captions import normalize_text
from errors import add_error_context
from g1_state import CONTROL_RATE

# ---- From a file name ----------------------------------------------------------------------------

AMASS_SUFFIX = re.compile(r"_(poses|stageii)(?!.*_(poses|stageii)).*")  # the last one, to the end
# Tags that describe the robot or the file, not the motion: G1, v2, 29dof, 50hz.
FILE_TAG = re.compile(
    r"(?<![^\W\d_])(unitree|retarget(ed)?|[a-z][0-2]?\d(?!\d))|\d+_?(dof|hz|fps)(?![a-z])"
)
ROTATION_VERBS = ("turn", "rotate", "spin")
MIN_ANGLE = 30  # a smaller number is a take's index, unless it follows a rotation verb


def infer_caption(name: str) -> str:
    """`G1_walk_fast_02` gives "walk fast", and `turn_90` gives "turn 90"."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", AMASS_SUFFIX.sub("", name))  # split camelCase
    text = FILE_TAG.sub(" ", text.casefold())
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+|[0-9]+", text):
        follows_rotation = bool(words) and words[-1] in ROTATION_VERBS
        if word.isalpha() or is_angle(word, follows_rotation):
            words.append(word)
    return " ".join(words) or name


def is_angle(digits: str, follows_rotation: bool) -> bool:
    if len(digits) == 1 or digits.startswith("0"):
        return False
    return follows_rotation or int(digits) >= MIN_ANGLE


# ---- From BABEL ----------------------------------------------------------------------------------


class BabelLabel(NamedTuple):
    text: str
    start_time: float | None  # s; None if the label describes the whole clip
    end_time: float | None


def get_amass_key(path: Path) -> str:
    """A clip's subject and name, without punctuation or case, which vary among copies."""
    parts = [path.parent.name, AMASS_SUFFIX.sub("", path.stem)]
    return "/".join(re.sub(r"[\W_]+", "_", part.casefold()).strip("_") for part in parts)


def read_babel(paths: list[Path]) -> dict[str, list[BabelLabel]]:
    """Labels by get_amass_key(): a clip's frame labels if it has any, or else its sequence's."""
    labels_by_clip = {}
    for path in paths:
        with add_error_context(path):
            entries = json.loads(path.read_bytes())
            if not isinstance(entries, dict) or set(map(type, entries.values())) != {dict}:
                raise ValueError("expected a BABEL file: a JSON object of entries")
            for entry in entries.values():
                for level in ("seq", "frame"):
                    # The extra_* files have a list of annotations, of which the first is used.
                    annotations = entry.get(f"{level}_anns") or [entry.get(f"{level}_ann") or {}]
                    labels = [
                        BabelLabel(label["proc_label"], label.get("start_t"), label.get("end_t"))
                        for label in annotations[0].get("labels") or []
                        if label["proc_label"] not in (None, "", "transition")
                    ]
                    if labels:
                        labels_by_clip[get_amass_key(Path(entry["feat_p"]))] = labels
    return labels_by_clip


def make_babel_captions(labels: list[BabelLabel], frame_count: int) -> np.ndarray:
    """Captions (F,). Where labels overlap, the later one wins. A gap gets the next label."""
    spans = [
        (start, end, text) for text, start, end in labels if start is not None and end is not None
    ]
    if not spans:
        caption = " and ".join(dict.fromkeys(label.text for label in labels))
        return np.full(frame_count, normalize_text(caption))

    spans.sort(key=lambda span: (span[0], -span[1]))
    start_times, _, texts = zip(*spans, strict=True)
    times = np.arange(frame_count) / CONTROL_RATE
    span_indices = np.searchsorted(start_times, times, "right").clip(max=len(spans) - 1)
    for index, (start_time, end_time, _) in enumerate(spans):
        span_indices[(start_time <= times) & (times < end_time)] = index
    return np.take([normalize_text(text) for text in texts], span_indices)
