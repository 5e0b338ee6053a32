"""Read a gamepad as guidance targets and captions for the G1.

Needs:  numpy, glfw (which mujoco installs); g1_control.py and what it needs.
"""

import warnings
from typing import NamedTuple

import glfw
import numpy as np

from g1_control import HEIGHT, VELOCITY

BUTTON_CAPTIONS = {
    glfw.GAMEPAD_BUTTON_DPAD_UP: "stand",
    glfw.GAMEPAD_BUTTON_DPAD_RIGHT: "walk",
    glfw.GAMEPAD_BUTTON_DPAD_DOWN: "jog",
    glfw.GAMEPAD_BUTTON_DPAD_LEFT: "squat down",
}
DEAD_ZONE = 0.12  # a centered stick does not read exactly 0
# For each column of the targets: its axis, and its values at the axis positions -1, 0 and 1.
# GLFW counts right and down as positive.
STICK_TARGETS = [
    (glfw.GAMEPAD_AXIS_LEFT_Y, (1.0, 0, -0.5)),  # forward, m/s
    (glfw.GAMEPAD_AXIS_LEFT_X, (0.3, 0, -0.3)),  # lateral, m/s
    (glfw.GAMEPAD_AXIS_RIGHT_X, (1.0, 0, -1.0)),  # yaw rate, rad/s
    (glfw.GAMEPAD_AXIS_RIGHT_Y, (0.78, 0.74, 0.55)),  # height, m
]


class GamepadInput(NamedTuple):
    targets: np.ndarray  # (4,), NaN where the sticks are centered
    gain_fraction: float  # of the guidance gain: 1 with the left trigger released, 0 with it down
    caption: str | None  # of a button that was pressed since the last read


def convert_sticks_to_targets(axes: list[float]) -> np.ndarray:
    positions = np.where(np.abs(axes) > DEAD_ZONE, axes, 0)
    targets = np.array(
        [np.interp(positions[axis], (-1, 0, 1), values) for axis, values in STICK_TARGETS]
    )
    if not targets[VELOCITY].any():
        targets[VELOCITY] = np.nan
    if not positions[glfw.GAMEPAD_AXIS_RIGHT_Y]:
        targets[HEIGHT] = np.nan
    return targets


class Gamepad:
    """The first connected gamepad, in the Xbox layout to which GLFW maps every known model."""

    def __init__(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            self.is_initialized = glfw.init()  # it fails without a display
        self.held_buttons: set[int] = set()
        self.has_trigger = False
        self.guidance_enabled = True

    def read(self) -> GamepadInput | None:
        """The current input, or None if no gamepad is connected."""
        if not self.is_initialized:
            return None
        glfw.poll_events()
        states = (glfw.get_gamepad_state(slot) for slot in range(glfw.JOYSTICK_LAST + 1))
        state = next(filter(None, states), None)
        if state is None:
            return None

        held_buttons = {button for button, is_down in enumerate(state.buttons) if is_down}
        pressed_buttons = held_buttons - self.held_buttons
        self.held_buttons = held_buttons
        if glfw.GAMEPAD_BUTTON_LEFT_BUMPER in pressed_buttons:
            self.guidance_enabled = not self.guidance_enabled
        captions = [name for button, name in BUTTON_CAPTIONS.items() if button in pressed_buttons]

        # A trigger goes from -1 when released to 1, but a gamepad that has none always reads 0.
        trigger = state.axes[glfw.GAMEPAD_AXIS_LEFT_TRIGGER]
        self.has_trigger |= trigger != 0
        targets = convert_sticks_to_targets(state.axes)
        return GamepadInput(
            targets=targets if self.guidance_enabled else np.full(4, np.nan),
            gain_fraction=(1 - trigger) / 2 if self.has_trigger else 1.0,
            caption=captions[0] if captions else None,
        )
