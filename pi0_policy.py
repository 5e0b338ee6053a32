"""Run a trained π0 on a robot: observations in, actions out, in this process or from a server.

An observation is a dict with the data set's keys, such as `observation.images.top` and
`observation.state`, and a prompt under `task` or `prompt`. With a batch axis, it is B robots.

Run:    python pi0_policy.py FILE [--port 8000]     serve infer() in openpi's websocket protocol
Shapes: B robots, H steps in a chunk, A action dimensions, S state dimensions.
Needs:  numpy; action_limits.py, onnx_runner.py, policy_inputs.py and what they need. A checkpoint
        takes torch and policy_torch.py, and an .onnx file the [onnx] extra instead.
Command: cli.py, policy_server.py and the [serve] extra.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from action_limits import Limiter
from dataset_metadata import DatasetMetadata
from errors import InputError, require_finite
from onnx_runner import OnnxModel, is_onnx_path
from policy_inputs import InputSpec, Observation, PolicyInputs

if TYPE_CHECKING:
    from pi0_mini import Pi0
    from policy_torch import TorchBackend

type PolicySource = str | Path | Pi0 | OnnxModel


class OnnxBackend:
    """An export, with the attributes and methods of policy_torch.TorchBackend."""

    def __init__(self, model: OnnxModel, seed: int) -> None:
        self.model = model
        self.config = SimpleNamespace(**model.metadata.config)
        self.metadata = model.metadata.dataset
        self.action_transform = model.metadata.action_transform
        self.generator = np.random.default_rng(seed)

    def sample_noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.generator.standard_normal(shape, np.float32)

    def sample(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        named_inputs = dict(zip(self.model.metadata.inputs, inputs, strict=True))
        return self.model.run(named_inputs)["actions"]


def load_backend(source: PolicySource, seed: int) -> OnnxBackend | TorchBackend:
    if isinstance(source, str | Path) and is_onnx_path(source):
        source = OnnxModel(source, "Pi0")
    if isinstance(source, OnnxModel):
        return OnnxBackend(source, seed)

    from policy_torch import TorchBackend

    return TorchBackend(source, seed)


class Policy:
    """A checkpoint, a shipped name or an .onnx file, with the queue that turns chunks into steps.

    It predicts a chunk every `replan` steps (LeRobot's n_action_steps), by default half a chunk.
    With a `delay`, a chunk is computed in the background while that many steps of the previous one
    run. Real-time chunking (`rtc`) guides it to match them, which an export cannot do.

    Actions stay within the limits of action_limits.py. `limits=False` leaves only the training
    range, to measure in a simulation what they cost.
    """

    def __init__(
        self,
        source: PolicySource,
        replan: int | None = None,
        delay: int = 0,
        rtc: bool | None = None,
        seed: int = 0,
        limits: bool = True,
    ) -> None:
        self.backend = load_backend(source, seed)
        self.model = self.backend.model
        self.config = self.backend.config
        self.metadata = self.backend.metadata or DatasetMetadata()
        transform = self.backend.action_transform
        state_dim = transform.state_dim if transform else self.config.state_size
        self.history_length = 1 if transform and transform.max_state_change else 0  # steps
        enforced = self.metadata if limits else replace(self.metadata, limits=None)
        self.limiter = Limiter(enforced, state_dim, self.config.action_size)
        self.input_spec = InputSpec(
            camera_count=self.config.camera_count,
            image_size=self.config.image_size,
            state_dim=self.limiter.state_dim,
            is_state_required=state_dim > 0,
            action_dim=self.config.action_size,
            vocabulary=self.config.vocabulary,
            metadata=self.metadata,
        )

        horizon = self.config.action_horizon
        self.replan = max(horizon // 2, 1) if replan is None else replan
        self.delay = delay
        if not (0 <= delay <= self.replan and 1 <= self.replan <= horizon - delay):
            raise InputError(
                f"chunks of {horizon} steps need 0 <= delay <= replan and "
                f"1 <= replan <= {horizon} - delay; got replan {self.replan} and delay {delay}"
            )
        is_export = isinstance(self.backend, OnnxBackend)
        if rtc and is_export:
            raise InputError("real-time chunking needs gradients, so a checkpoint, not its export")
        self.rtc = not is_export if rtc is None else rtc
        self.executor = ThreadPoolExecutor(1)
        self.reset()

    @property
    def about(self) -> dict[str, object]:
        """The cameras, column names, rate and action range of the training data."""
        return self.metadata.to_dict()

    @property
    def server_metadata(self) -> dict[str, object]:
        return self.about | {"action_horizon": self.config.action_horizon}

    def reset(self) -> None:
        """Call at the start of every episode."""
        self.inputs: PolicyInputs | None = None  # the latest observation
        self.previous_state: np.ndarray | None = None  # (B, S), if the last step read it
        self.previous_action: np.ndarray | None = None  # (B, A)
        self.clear_queue()

    def clear_queue(self) -> None:
        """Discard the planned actions, so that the next step waits for a new chunk."""
        self.step_count = 0
        self.action_queue = np.zeros((0, 0, self.config.action_size), np.float32)  # (B, steps, A)
        self.pending_chunk: Future[np.ndarray] | None = None

    # ---- One chunk -------------------------------------------------------------------------------

    def parse_observation(self, observation: Observation) -> PolicyInputs:
        inputs = PolicyInputs(observation, self.input_spec)
        self.limiter.state_range.check(inputs.state)
        return inputs

    def build_model_inputs(
        self, inputs: PolicyInputs, previous_action: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The images, tokens, state and noise of Pi0.sample()."""
        images = inputs.read_images()
        transform = self.backend.action_transform
        states = inputs.state, inputs.previous_state
        state = self.limiter.build_state_input(transform, *states, previous_action)
        shape = inputs.batch_size, self.config.action_horizon, self.config.action_size
        noise = self.backend.sample_noise(shape) * self.metadata.temperature
        return images, inputs.tokens, state, noise

    def predict_action_chunk(
        self, model_inputs: Sequence[np.ndarray], previous_chunk: np.ndarray | None = None
    ) -> np.ndarray:
        """Actions (B, H, A) before any limit. They continue `previous_chunk`, if given."""
        if previous_chunk is None or isinstance(self.backend, OnnxBackend):
            chunk = self.backend.sample(model_inputs)
        else:
            chunk = self.backend.sample_with_rtc(model_inputs, previous_chunk, self.delay)
        return require_finite("the model's output", chunk)

    def infer(self, observation: Observation) -> dict[str, np.ndarray]:
        """A whole chunk, {"actions": (H, A)}. It neither reads nor changes the queue."""
        inputs = self.parse_observation(observation)
        previous_action = self.limiter.forget_if_displaced(inputs.state, inputs.previous_action)
        chunk = self.predict_action_chunk(self.build_model_inputs(inputs, previous_action))
        chunk = self.limiter.limit_actions(chunk, inputs.state, previous_action)
        return {"actions": chunk if inputs.batch_shape else chunk[0]}

    # ---- One step --------------------------------------------------------------------------------

    def read_inputs(self, observation: Observation | Callable[[], Observation]) -> PolicyInputs:
        """This step's inputs. A new prompt makes the queue obsolete."""
        previous_state, self.previous_state = self.previous_state, None
        steps_until_chunk = -self.step_count % self.replan
        is_needed = steps_until_chunk <= self.history_length or self.limiter.is_position.any()
        if self.inputs and callable(observation) and not is_needed:
            return self.inputs
        inputs = self.parse_observation(observation() if callable(observation) else observation)
        if self.inputs and inputs.batch_size != self.inputs.batch_size:
            raise InputError(
                f"the batch size changed from {self.inputs.batch_size} to {inputs.batch_size}; "
                "call reset() first"
            )
        if self.inputs and not np.array_equal(inputs.tokens, self.inputs.tokens):
            self.clear_queue()
        if previous_state is not None and np.isnan(inputs.previous_state).all():
            inputs.previous_state = previous_state
        self.inputs = inputs
        self.previous_state = inputs.state
        return inputs

    def update_queue(self, inputs: PolicyInputs, previous_action: np.ndarray) -> None:
        """Take over a chunk that is due, and start the next one every `replan` steps."""

        def limit_actions(actions: np.ndarray) -> np.ndarray:
            return self.limiter.limit_actions(actions, inputs.state, previous_action)

        if self.pending_chunk and self.step_count % self.replan == self.delay % self.replan:
            chunk = self.pending_chunk.result()
            self.action_queue = limit_actions(chunk[:, self.delay :])  # earlier steps are past
            self.pending_chunk = None
        if self.step_count % self.replan:
            return
        model_inputs = self.build_model_inputs(inputs, previous_action)
        if self.step_count and self.delay:
            previous_chunk = limit_actions(self.action_queue) if self.rtc else None
            predict = self.predict_action_chunk
            self.pending_chunk = self.executor.submit(predict, model_inputs, previous_chunk)
        else:  # the robot waits for this chunk
            self.action_queue = limit_actions(self.predict_action_chunk(model_inputs))

    def select_action(self, observation: Observation | Callable[[], Observation]) -> np.ndarray:
        """The next action (A,), limited by this step's state.

        An image may be a function, which is then only called when a chunk is predicted. So may the
        whole observation, which a state history also needs one step earlier, and position targets
        at every step.
        """
        inputs = self.read_inputs(observation)
        previous_action = inputs.previous_action
        if self.previous_action is not None and np.isnan(previous_action).all():
            previous_action = self.previous_action
        if self.limiter.find_displaced(inputs.state, previous_action).any():
            self.clear_queue()  # it was planned for another pose
            previous_action = self.limiter.forget_if_displaced(inputs.state, previous_action)

        self.update_queue(inputs, previous_action)
        planned, self.action_queue = np.split(self.action_queue, [1], axis=1)
        action = self.limiter.limit_actions(planned, inputs.state, previous_action)[:, 0]
        self.previous_action = action
        self.step_count += 1
        return (action if inputs.batch_shape else action[0]).copy()


def main() -> None:
    import cli
    import policy_server

    with cli.handle_errors():
        parser = cli.ArgumentParser(description=__doc__)
        parser.add_argument("checkpoint", help="a checkpoint, a shipped name or an .onnx file")
        parser.add_argument("--host", default="127.0.0.1", help="the server has no authentication")
        parser.add_argument("--port", type=int, default=8000, help="0 selects a free port")
        parser.add_argument("--seed", type=cli.parse_seed, default=0, help="of the sampling noise")
        args = parser.parse_args()
        policy = Policy(args.checkpoint, seed=args.seed)
        with policy_server.make_server(policy, args.host, args.port) as server:
            print(f"Serving on ws://{args.host}:{server.socket.getsockname()[1]}", flush=True)
            server.serve_forever()


if __name__ == "__main__":
    main()
