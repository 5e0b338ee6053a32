"""The simulation behind web_ui.py: one G1, its Controller, and a queue of the user's requests.

A request may come from any thread, but only the thread that calls apply_requests() and step()
changes the Controller. Text is parsed on a thread of its own, since an unknown word may have to
download the sentence encoder, and the robot must keep its balance and obey "stop" meanwhile.

Needs:  command_parser.py, g1.py, gamepad.py, predactor_mini.py and what they need.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import Thread

import numpy as np

import command_parser
import g1
import g1_control
import g1_state
from errors import InputError
from g1_control import VELOCITY
from gamepad import Gamepad
from predactor_mini import Controller

AUTO_RESET_DELAY = 1.5  # s on the floor
STRIDE_STEP_COUNT = 36  # measurements are averaged over one stride
LATENCY_SAMPLE_COUNT = 3000  # the latest minute

type Action = Callable[[], str | None]  # changes the Controller, and may return a message
type BlendTerm = tuple[str, str, float]  # from, to, weight


class Simulation:
    """`max_force` (N) and `max_torque` (N m) limit what the mouse applies to a body."""

    def __init__(self, controller: Controller, max_force: float, max_torque: float) -> None:
        self.controller = controller
        self.commands = controller.commands
        self.robots = g1.Robots(1)
        self.wrench_limits = np.array([[max_force], [max_torque]])
        self.gamepad = Gamepad()
        self.gamepad_targets = np.full(4, np.nan)

        self.request_ids = itertools.count(1)
        self.pending_ids: set[int] = set()  # being parsed, or queued
        self.queue: deque[tuple[int, Action]] = deque()
        self.last_applied_id = 0
        self.message = ""

        self.auto_reset = True
        self.step_count = 0
        self.fall_count = 0
        self.fallen_step_count = 0  # 0 while the robot is upright
        self.last_fall = ""
        self.latencies: deque[float] = deque(maxlen=LATENCY_SAMPLE_COUNT)  # ms
        self.measurements = deque([np.zeros(4)], maxlen=STRIDE_STEP_COUNT)  # as the targets

    # -- Requests, from any thread

    @property
    def has_newer_request(self) -> bool:
        """Whether a request that could still change the Controller is pending."""
        return max(self.pending_ids, default=0) > self.last_applied_id

    def create_request_id(self) -> int:
        request_id = next(self.request_ids)
        self.pending_ids.add(request_id)
        return request_id

    def submit(self, action: Action) -> None:
        self.queue.append((self.create_request_id(), action))

    def submit_after_parsing(self, parse: Callable[[], Action]) -> None:
        """Run `parse` in the background, and queue the action that it returns."""
        request_id = self.create_request_id()
        self.message = "Parsing... The first unknown word loads the sentence encoder."

        def run_parser() -> None:
            try:
                action = parse()
            except InputError as error:
                action = partial(reject_request, error)
            self.queue.append((request_id, action))

        Thread(target=run_parser, daemon=True).start()

    def submit_text(self, command: str) -> None:
        def parse() -> Action:
            self.commands.interpret_command(command, 0)  # cached, so apply_text() does not block
            return partial(self.apply_text, command)

        self.submit_after_parsing(parse)

    def submit_blend(self, terms: Sequence[BlendTerm]) -> None:
        """The ends of these terms are free text."""

        def parse_end(text: str) -> str:
            encoder = self.commands.text_encoder
            return command_parser.parse_single_caption(text, encoder) if text.strip() else ""

        def parse() -> Action:
            parsed = [(parse_end(start), parse_end(end), w) for start, end, w in terms if w]
            return partial(self.apply_blend, parsed)

        self.submit_after_parsing(parse)

    # -- Actions, on the simulation's thread

    def apply_requests(self) -> None:
        """Run the queued actions, except one that was parsed after a later one had been applied."""
        while self.queue:
            request_id, action = self.queue.popleft()
            if request_id > self.last_applied_id:
                try:
                    self.message = action() or ""
                    self.last_applied_id = request_id
                except InputError as error:
                    self.message = str(error)
                if self.fallen_step_count:
                    self.message = f"The robot has fallen: press Reset. {self.message}"
            self.pending_ids.remove(request_id)

    def apply_text(self, command: str) -> str:
        prefix = "Heard" if self.commands.interpret_command(command, 0) else "Continuing"
        return f"{prefix}: {self.controller.say(command)}"

    def apply_blend(self, terms: Sequence[BlendTerm]) -> str:
        """Returns an explanation if a term subtracts a caption that the blend does not contain."""
        self.commands.set_blend(terms)
        base = self.commands.get_active_caption(0)
        contained = {"", base, *(end for _, end, _ in terms)}
        for start, end, _ in terms:
            if start not in contained:
                return (
                    f'The blend starts from "{base}", so the row from "{start}" to "{end}" may do '
                    f'little. Say "{start}" first.'
                )
        return f'The blend starts from "{base}".' if terms else ""

    def apply_targets(self, values: Mapping[int, float]) -> None:
        """Set targets by column. A velocity target replaces a destination."""
        targets = self.controller.targets.copy()
        targets[0, list(values)] = list(values.values())
        g1_control.check_targets(targets)
        if np.isfinite(targets[0, VELOCITY]).any():
            self.controller.go_to(None)
        self.controller.targets = targets

    def poll_gamepad(self) -> float | None:
        """Submit any new input. Returns the fraction of the gain to use, or None if unplugged."""
        gamepad_input = self.gamepad.read()
        targets = gamepad_input.targets if gamepad_input else np.full(4, np.nan)
        if not np.array_equal(targets, self.gamepad_targets, equal_nan=True):
            self.gamepad_targets = targets
            self.submit(partial(self.apply_targets, dict(enumerate(targets))))
        if gamepad_input is None:
            self.submit(
                lambda: "No gamepad was found. It must be on this computer, with a display."
            )
            return None
        if gamepad_input.caption:
            self.submit(partial(self.apply_text, gamepad_input.caption))
        return gamepad_input.gain_fraction

    def reset(self) -> str:
        """Return the robot to the origin. The commands stay in force."""
        message = f"Reset after a fall {self.last_fall}." if self.fallen_step_count else ""
        self.robots.reset(np.arange(1))
        self.controller.reset()
        self.fallen_step_count = 0
        return message

    # -- Physics

    def step(self, wrenches: np.ndarray | None = None) -> None:
        """One control step, with an external force and torque on each body: (bodies, 6)."""
        robots = self.robots
        if self.auto_reset and self.fallen_step_count > AUTO_RESET_DELAY * g1_state.CONTROL_RATE:
            self.message = self.reset()
        if wrenches is not None:
            vectors = wrenches.reshape(-1, 2, 3)
            ratios = np.linalg.norm(vectors, axis=2, keepdims=True) / self.wrench_limits
            robots.batch.xfrc_applied[0] = (vectors / ratios.clip(min=1)).reshape(-1, 6)

        if self.fallen_step_count:
            robots.step(robots.get_passive_action())
            self.fallen_step_count += 1
        else:
            start_time = time.perf_counter()
            action = self.controller(robots.observe(), robots.qpos)
            self.latencies.append(1000 * (time.perf_counter() - start_time))
            robots.step(action)
            if robots.has_fallen()[0]:
                self.record_fall()
        self.step_count += 1
        state = g1_state.compute_root_state(robots.qpos, robots.qvel)[0]
        self.measurements.append(state[list(self.controller.policy.config.guided_state_indices)])

    def record_fall(self) -> None:
        x, y = self.robots.qpos[0, :2]
        command = self.controller.active_command
        self.last_fall = f'at step {self.step_count}, at {x:.1f}, {y:.1f} m, during "{command}"'
        self.message = f"The robot fell {self.last_fall}."
        self.fall_count += 1
        self.fallen_step_count = 1


def reject_request(error: InputError) -> None:
    """The action for text that did not parse."""
    raise error
