"""Drive the G1 from a browser: by text, guidance targets, a destination, a gamepad or a push.

The Controller holds the only state. A widget submits a request to change it, and the page is
redrawn from it. On a slow computer the simulation slows down too, so the robot keeps its balance.

Run:    python web_ui.py [--checkpoint FILE] [--host 127.0.0.1] [--port 8765] [--no-browser]
Needs:  the [web] extra; cli.py, predactor_onnx.py, web_simulation.py and what they need.
"""

import argparse
import itertools
import json
import os
import signal
import socket
import threading
import time
import webbrowser
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import mujoco
import numpy as np
import torch
from tqdm import tqdm

import cli
import guidance
import predactor_onnx
import runs
from errors import InputError, add_error_context, import_optional
from file_io import write_atomically
from g1_control import FORWARD, LATERAL, MAX_GUIDANCE_SCALE, TARGET_RANGES, YAW, WaypointConfig
from g1_state import CONTROL_RATE, compute_world_trajectories
from predactor_mini import Controller
from web_simulation import Action, BlendTerm, Simulation

if TYPE_CHECKING:
    import viser

EXAMPLE_COMMANDS = [
    ["stand", "walk", "jog", "run"],
    ["squat down", "get down"],
    ["raise hand", "jump up"],
    ["wave", "kick", "walk and wave"],
]
INITIAL_BLEND_ROWS = [
    ("stand", "walk"),
    ("walk", "run"),
    ("stand", "squat down"),
    ("get down", "raise hand"),
]
MAX_BLEND_ROW_COUNT = 15
INITIAL_TARGETS = (0.5, 0.0, 0.0, 0.74)  # a plain walk
MULTILINE_STATUS_LABELS = ("Message", "Active command", "Targets", "Measured", "Last fall")
TRAJECTORY_COLOR = (240, 100, 30)
DESTINATION_COLOR = (40, 120, 200)
DESTINATION_RADIUS = 0.09  # m
DRAW_INTERVAL = 2  # control steps
STATUS_INTERVAL = 10
MAX_LAG = 0.1  # s: a longer delay is not made up by running faster than real time
TEXT_HELP = """CFG scale: 0 ignores the text, 1 follows it, and more exaggerates it.

The orange lines are where the policy predicts that its pelvis, hands and feet will go.

Shift-click the floor to walk there. Ctrl-drag to push (right button) or twist (left)."""


class Scene:
    """The 3D view. It follows the robot: the pelvis is at the origin, and the world is offset."""

    def __init__(self, server: viser.ViserServer, simulation: Simulation) -> None:
        self.server = server
        self.simulation = simulation
        self.model = simulation.robots.model
        self.data = mujoco.MjData(self.model)  # a copy of the robot's, for drawing and the mouse
        self.view = import_optional("mjviser", "web").ViserMujocoScene(server, self.model, 1)
        self.view.camera_tracking_enabled = True
        self.mouse = self.view.enable_perturbation()
        server.initial_camera.position = (1.2, -1.8, 0.35)
        server.initial_camera.look_at = (0, 0, -0.1)
        self.trajectories = server.scene.add_line_segments(
            "/trajectories", np.zeros((1, 2, 3)), TRAJECTORY_COLOR, thickness=0.012
        )
        self.destination_marker = server.scene.add_icosphere(
            "/fixed_bodies/destination", DESTINATION_RADIUS, color=DESTINATION_COLOR, visible=False
        )

    def add_floor_click_handler(self, handler: Callable[[float, float], None]) -> None:
        """Call handler(x, y) with the world position of each Shift-click on the floor."""

        @self.server.scene.on_click(modifier="shift")
        def intersect_floor(event: viser.SceneClickEvent) -> None:
            origin = np.array(event.ray_origin) - self.mouse.offset
            direction = np.array(event.ray_direction)
            if direction[2] < 0:
                x, y, _ = origin - direction * origin[2] / direction[2]
                handler(float(x), float(y))

    def copy_robot_state(self) -> None:
        mujoco.mj_forward(self.model, self.simulation.robots.batch.get_data(0, self.data))

    def compute_mouse_wrenches(self) -> np.ndarray:
        """The force and torque (bodies, 6) of the current drag."""
        self.mouse.step(self.data, paused=False)
        if not self.mouse.pert.active:  # deselect, so that the next drag picks its own body
            self.mouse.pert.select = 0
        return self.data.xfrc_applied

    def draw(self) -> None:
        simulation = self.simulation
        self.view.update_from_mjdata(self.data)
        states = simulation.controller.predicted_states[0]
        points = compute_world_trajectories(simulation.robots.qpos[0], states)
        segments = np.stack([points[:, :-1], points[:, 1:]], axis=2) + self.mouse.offset
        self.trajectories.points = segments.reshape(-1, 2, 3).astype(np.float32)
        self.trajectories.visible = not simulation.fallen_step_count

        self.destination_marker.visible = bool(simulation.commands.has_destination[0])
        if self.destination_marker.visible:
            x, y = simulation.commands.destinations[0]
            self.destination_marker.position = (x, y, DESTINATION_RADIUS)


class BlendRow(NamedTuple):
    start: viser.GuiTextHandle
    end: viser.GuiTextHandle
    weight: viser.GuiSliderHandle[float]


def add_edit_handler[Value](
    widget: viser.GuiInputHandle[Value], handler: Callable[[], None]
) -> None:
    """Call `handler` when a user changes the widget, but not when the page redraws it."""
    widget.on_update(lambda event: handler() if event.client else None)


def set_value[Value](widget: viser.GuiInputHandle[Value], value: Value) -> None:
    widget.value = value  # type: ignore[misc]  # mypy does not find viser's setter


def read_slider(slider: viser.GuiSliderHandle[float]) -> float:
    """Its text box can hold a value outside its range, or none."""
    return float(np.clip(np.nan_to_num(slider.value), slider.min, slider.max))


def format_targets(targets: np.ndarray) -> str:
    lines = [
        f"{name} {value:z.2f} {limits.unit}"
        for (name, limits), value in zip(TARGET_RANGES.items(), targets, strict=True)
        if np.isfinite(value)
    ]
    return "\n".join(lines) or "none"


def format_status(simulation: Simulation) -> dict[str, str]:
    """The status panel's text, by label."""
    commands = simulation.commands
    position = simulation.robots.qpos[0, :2]
    active_command = simulation.controller.active_command
    if commands.arrived[0]:
        active_command += " (arrived)"
    if simulation.fallen_step_count:
        active_command = f"fallen; told to {active_command}"
    destination = "none"
    if commands.has_destination[0]:
        x, y = commands.destinations[0]
        destination = f"{x:.1f}, {y:.1f}: {np.linalg.norm((x, y) - position):.1f} m away"
    recent_latencies = list(simulation.latencies)[-CONTROL_RATE:]
    return {
        "Message": simulation.message,
        "Active command": active_command,
        "Targets": format_targets(commands.get_targets()[0]),
        "Measured": format_targets(np.mean(simulation.measurements, axis=0)),
        "Destination": destination,
        "Position (m)": "{:z.2f}, {:z.2f}".format(*position),
        "Step": str(simulation.step_count),
        "Tick (ms)": f"{np.median(recent_latencies or [0]):.1f}",
        "Last fall": simulation.last_fall or "none",
    }


class Page:
    """The widgets, shared by every open tab. Their handlers run on viser's threads."""

    def __init__(self, server: viser.ViserServer, simulation: Simulation) -> None:
        self.gui = server.gui
        self.simulation = simulation
        self.controller = simulation.controller
        self.commands = simulation.commands
        self.scene = Scene(server, simulation)
        self.mirrored_state: object = None

        self.gui.configure_theme(control_width="medium", show_logo=False, show_share_button=False)
        self.gui.main_panel.dock_right()
        self.build_status_panel()
        tabs = self.gui.add_tab_group()
        with tabs.add_tab("Text"):
            self.build_text_tab()
        with tabs.add_tab("Blend"):
            self.build_blend_tab()
        with tabs.add_tab("Guide"):
            self.build_guide_tab()
        with tabs.add_tab("Go to"):
            self.build_destination_tab()

    def add_button(self, label: str, action: Action) -> None:
        self.gui.add_button(label).on_click(lambda _: self.simulation.submit(action))

    def build_status_panel(self) -> None:
        """A panel of its own never scrolls out of view, and text boxes render no markup."""
        panel = self.gui.add_panel()
        with panel.add_tab("Status"):
            self.status_boxes = {
                label: self.gui.add_text(
                    label, text, multiline=label in MULTILINE_STATUS_LABELS, disabled=True
                )
                for label, text in format_status(self.simulation).items()
            }
            self.pause_checkbox = self.gui.add_checkbox("Pause", False)
            self.auto_reset_checkbox = self.gui.add_checkbox("Reset after a fall", True)
            self.add_button("Reset", self.simulation.reset)
        panel.dock_left()
        panel.set_width(330)

    def build_text_tab(self) -> None:
        with self.gui.add_form(None) as form:
            box = self.gui.add_text("Command", "", hint='Such as "walk, then jump". Press Enter')
        form.on_submit(lambda _: self.simulation.submit_text(box.value))
        for commands in EXAMPLE_COMMANDS:
            buttons = self.gui.add_button_group("", commands)
            buttons.on_click(lambda event: self.simulation.submit_text(event.target.value))
        scale = self.controller.guidance_scale
        self.scale_slider = self.gui.add_slider("CFG scale", 0, MAX_GUIDANCE_SCALE, 0.1, scale)
        self.gui.add_markdown(TEXT_HELP)

    def build_blend_tab(self) -> None:
        self.gui.add_markdown(
            "Each row adds weight × (To − From) to the command that the blend starts from. "
            "For the full effect of a row, first give its From as a command."
        )
        self.blend_base_box = self.gui.add_text("Starts from", "stand", disabled=True)
        self.blend_folder = self.gui.add_folder("Rows")
        self.blend_rows: list[BlendRow] = []
        self.blend_row_numbers = itertools.count(1)
        for start, end in INITIAL_BLEND_ROWS:
            self.add_blend_row(start, end)
        self.add_button("Add a row", self.add_blend_row)

    def add_blend_row(self, start: str = "", end: str = "") -> None:
        if len(self.blend_rows) == MAX_BLEND_ROW_COUNT:
            raise InputError(f"a blend has at most {MAX_BLEND_ROW_COUNT} rows")
        number = next(self.blend_row_numbers)
        with self.blend_folder:
            row = BlendRow(
                self.gui.add_text(f"From {number}", start),
                self.gui.add_text(f"To {number}", end),
                self.gui.add_slider(f"Weight {number}", -1, 1, 0.05, 0.0),
            )
            remove_button = self.gui.add_button(f"Remove row {number}", color="gray")
        self.blend_rows.append(row)
        add_edit_handler(row.start, self.submit_blend)
        add_edit_handler(row.end, self.submit_blend)
        add_edit_handler(row.weight, self.submit_blend)

        @remove_button.on_click
        def remove_row(_: object) -> None:
            self.blend_rows.remove(row)
            for widget in (*row, remove_button):
                widget.remove()
            self.submit_blend()

    def get_blend_terms(self) -> list[BlendTerm]:
        return [(row.start.value, row.end.value, row.weight.value) for row in self.blend_rows[:]]

    def submit_blend(self) -> None:
        self.simulation.submit_blend(self.get_blend_terms())

    def build_guide_tab(self) -> None:
        def toggle_guidance() -> None:
            if self.guidance_checkbox.value:
                self.submit_targets([FORWARD, LATERAL, YAW])
            else:
                self.submit_targets(range(len(TARGET_RANGES)), enabled=False)

        def toggle_target(column: int) -> None:
            self.submit_targets([column], enabled=self.target_checkboxes[column].value)

        self.guidance_checkbox = self.gui.add_checkbox("Guidance on", False)
        add_edit_handler(self.guidance_checkbox, toggle_guidance)
        self.target_checkboxes: list[viser.GuiCheckboxHandle] = []
        self.target_sliders: list[viser.GuiSliderHandle[float]] = []
        for column, (name, (low, high, unit)) in enumerate(TARGET_RANGES.items()):
            checkbox = self.gui.add_checkbox(f"Steer {name}", False)
            label = f"{name.title()} ({unit})"
            slider = self.gui.add_slider(label, low, high, 0.01, INITIAL_TARGETS[column])
            add_edit_handler(checkbox, partial(toggle_target, column))
            add_edit_handler(slider, partial(self.submit_targets, [column]))
            self.target_checkboxes.append(checkbox)
            self.target_sliders.append(slider)
        gain = self.controller.guidance_gain
        self.gain_slider = self.gui.add_slider("Gain", 0, guidance.MAX_GAIN, 0.05, gain)
        self.gui.add_markdown("Gain: how strongly the predicted states are moved to the targets.")
        has_gamepad = self.simulation.gamepad.read() is not None
        self.gamepad_checkbox = self.gui.add_checkbox("Use the gamepad", has_gamepad)

    def submit_targets(self, columns: Sequence[int], enabled: bool = True) -> None:
        """Set these targets from their sliders, or clear them."""
        values = {i: self.target_sliders[i].value if enabled else np.nan for i in columns}
        self.simulation.submit(partial(self.simulation.apply_targets, values))

    def build_destination_tab(self) -> None:
        def go_to_clicked_point(x: float, y: float) -> None:
            set_value(x_box, round(x, 1))
            set_value(y_box, round(y, 1))
            self.simulation.submit(set_destination)

        def set_destination() -> None:
            self.controller.go_to([x_box.value, y_box.value])

        def apply_tuning() -> None:
            values = {name: box.value for name, box in tuning_boxes.items()}
            self.commands.waypoint_config = WaypointConfig(**values)

        x_box = self.gui.add_number("X (m)", 3.0, step=0.1)
        y_box = self.gui.add_number("Y (m)", 0.0, step=0.1)
        self.scene.add_floor_click_handler(go_to_clicked_point)
        self.add_button("Set destination", set_destination)
        self.add_button("Cancel", partial(self.simulation.apply_text, "stand"))
        with self.gui.add_folder("Controller tuning", expand_by_default=False):
            tuning_boxes = {
                name: self.gui.add_number(name.replace("_", " "), value, step=0.01)
                for name, value in asdict(self.commands.waypoint_config).items()
            }
            self.add_button("Apply the tuning", apply_tuning)

    def step(self) -> None:
        """Apply the user's input, and advance the simulation by one control step."""
        simulation = self.simulation
        gain_fraction = simulation.poll_gamepad() if self.gamepad_checkbox.value else 1.0
        if gain_fraction is None:
            set_value(self.gamepad_checkbox, False)
            gain_fraction = 1.0
        self.controller.guidance_gain = read_slider(self.gain_slider) * gain_fraction
        self.controller.guidance_scale = read_slider(self.scale_slider)
        simulation.auto_reset = self.auto_reset_checkbox.value
        simulation.apply_requests()
        self.scene.copy_robot_state()
        if not self.pause_checkbox.value:
            simulation.step(self.scene.compute_mouse_wrenches())

    def redraw_widgets(self) -> None:
        for label, text in format_status(self.simulation).items():
            set_value(self.status_boxes[label], text)
        set_value(self.blend_base_box, self.commands.get_active_caption(0))

        # Rewrite the inputs only after a change, or this could undo an edit that is on its way.
        is_guided = np.isfinite(self.controller.targets[0]).tolist()
        is_blended = bool(self.commands.plans[0].blend)
        state = is_guided, is_blended, self.simulation.last_applied_id, self.simulation.message
        if state == self.mirrored_state or self.simulation.has_newer_request:
            return
        self.mirrored_state = state
        set_value(self.guidance_checkbox, any(is_guided))
        for checkbox, value in zip(self.target_checkboxes, is_guided, strict=True):
            set_value(checkbox, value)
        if not is_blended:
            for row in self.blend_rows[:]:
                set_value(row.weight, 0)

    def run(self, stop_requested: threading.Event) -> None:
        """Step in real time until `stop_requested` is set."""
        deadline = time.perf_counter()
        for frame_index in itertools.count():
            if stop_requested.is_set():
                break
            self.step()
            if frame_index % DRAW_INTERVAL == 0:
                self.scene.draw()
            if frame_index % STATUS_INTERVAL == 0:
                self.redraw_widgets()
            deadline = max(deadline + 1 / CONTROL_RATE, time.perf_counter() - MAX_LAG)
            time.sleep(max(deadline - time.perf_counter(), 0))

    def get_settings(self) -> dict[str, object]:
        """What settings.json records. An unused target has the value of its slider."""
        commands = self.commands
        targets = self.controller.targets[0]
        is_guided = np.isfinite(targets).tolist()
        settings: dict[str, object] = {
            "text": self.controller.active_command,
            "destination": commands.destinations[0].tolist()
            if commands.has_destination[0]
            else None,
            "arrived": bool(commands.arrived[0]),
            "cfg": self.controller.guidance_scale,
            "gain": self.controller.guidance_gain,
            "guidance": any(is_guided),
            "following": asdict(commands.waypoint_config),
            "blend": self.get_blend_terms(),
            "blend_starts_from": commands.get_active_caption(0),
        }
        for column, name in enumerate(TARGET_RANGES):
            slider = self.target_sliders[column]
            settings[name] = targets[column] if is_guided[column] else slider.value
            settings[f"steer_{name}"] = is_guided[column]
        return settings


def parse_options() -> argparse.Namespace:
    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    add("--checkpoint", default="predactor", help="a checkpoint, or an exported model.onnx")
    add("--host", default="127.0.0.1", help="anyone who can reach this address can drive")
    add("--port", type=int, default=8765, help="0 picks a free one")
    add("--no-browser", action="store_true", help="do not open the page")
    add("--max-force", type=cli.parse_positive_int, default=120, help="of a mouse push, in N")
    add("--max-torque", type=cli.parse_positive_int, default=30, help="of a mouse twist, in N m")
    return parser.parse_args()


@cli.handle_errors()
def main() -> None:
    args = parse_options()
    server_type = import_optional("viser", "web").ViserServer
    torch.set_num_threads(1)  # one robot gains nothing from more, and the browser needs a core
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which os._exit() would leak
    controller = Controller(predactor_onnx.load_policy(args.checkpoint), seed=args.seed)
    is_ipv6 = ":" in args.host
    # Bind once to report a bad address. viser would hang on it, or silently try the next port.
    with add_error_context(f"cannot listen on {args.host}:{args.port}"):
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        socket.create_server((args.host, args.port), family=family).close()
    output_directory = runs.create_output_directory(args, "web")
    server = server_type(args.host, args.port, "PredActor", verbose=False)
    server.request_share_url = lambda *_, **__: None  # no public tunnel, even if a client asks
    simulation = Simulation(controller, args.max_force, args.max_torque)
    page = Page(server, simulation)

    stop_requested = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_requested.set())
    host = f"[{args.host}]" if is_ipv6 else args.host
    url = f"http://{host}:{server.get_port()}"
    print(f"Open {url} and press Ctrl-C here to stop", flush=True)
    if not args.no_browser:
        webbrowser.open(url)
    start_time = time.monotonic()
    page.run(stop_requested)

    options = {name: value for name, value in vars(args).items() if name != "passed_options"}
    settings = json.dumps(options | page.get_settings(), indent=2, default=str)
    write_atomically(output_directory / "settings.json", settings.encode())
    median, p95 = np.percentile(simulation.latencies or [0], [50, 95])
    metrics = {
        "steps": simulation.step_count,
        "falls": simulation.fall_count,
        "steps_per_second": simulation.step_count / (time.monotonic() - start_time),
        "tick_ms": median,
        "tick_p95_ms": p95,
    }
    runs.report_metrics(output_directory, metrics)
    server.stop()
    if simulation.pending_ids:  # a normal exit would wait for the threads of a stalled download
        os._exit(0)


if __name__ == "__main__":
    main()
