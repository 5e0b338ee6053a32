"""The commands in force for B G1 robots: captions, blends, guidance targets and destinations.

Only what the user asked for is stored. What follows from it is derived at each control step, so it
ends with its cause: a robot that walks only because it has a velocity target stands without one.

Shapes: B robots. Targets are (B, 4), as in g1_control.py.
Needs:  torch, numpy; captions.py, errors.py; g1_control.py, text_encoder.py and what they need.
        Text commands also take command_parser.py and what it needs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

import g1_control
from captions import GAITS, GAITS_BY_SPEED, LEG_CAPTIONS, WALKING_GAITS, join_caption, split_caption
from errors import InputError, require_finite
from g1_control import FORWARD, HEIGHT, LATERAL, VELOCITY, YAW
from text_encoder import TextEncoder

SEQUENCE_STEP_DURATION = 150  # control steps (3 s) for each caption of "walk, then jump"
MAX_COORDINATE = 10_000  # m: float32 still resolves a millimeter there
MIN_WEIGHT = 1e-6  # of a caption in a blend: less is the rounding error of terms that cancel
STATIONARY_CAPTIONS = set(LEG_CAPTIONS) - set(GAITS)
POSTURE_HEIGHTS = {"stand": 0.77, "squat down": 0.57, "get down": 0.45}  # m, of the pelvis

type CaptionWeights = Mapping[str, float]  # a text latent, as a weighted sum of captions' latents

# ---- What captions imply for the targets ---------------------------------------------------------


def get_conflicting_targets(legs: str) -> list[int]:
    """The target columns that a new leg caption clears."""
    if legs == "walk":  # it is trained to follow any target
        return []
    if legs == "stand":
        return [FORWARD, LATERAL, YAW]
    if legs in [*GAITS_BY_SPEED, "walk backward", "crouch walk"]:  # these can still be steered
        return [FORWARD, HEIGHT]
    return [FORWARD, LATERAL, YAW, HEIGHT]


def get_default_targets(weights: CaptionWeights, speeds: Sequence[float]) -> np.ndarray:
    """The targets (4,) that apply where the user sets none. `speeds` follows GAITS_BY_SPEED."""
    targets = np.full(4, np.nan)
    if len(weights) != 1:
        targets[HEIGHT] = interpolate_height(weights)
        return targets
    legs, _ = split_caption(*weights)
    if legs in GAITS and legs not in ("turn left", "turn right"):
        targets[YAW] = 0
    if legs in GAITS_BY_SPEED[: len(speeds)]:
        targets[FORWARD] = speeds[GAITS_BY_SPEED.index(legs)]
    if legs in GAITS_BY_SPEED and legs in WALKING_GAITS:  # this target would make a run veer
        targets[LATERAL] = 0
    return targets


def interpolate_height(weights: CaptionWeights) -> float:
    """The pelvis height for a blend of static postures, and NaN for any other blend.

    The policy has seen no latent between two postures, and snaps to the nearer one.
    """
    postures = [split_caption(caption)[0] for caption in weights]
    if len(set(postures)) < 2 or set(postures) - set(POSTURE_HEIGHTS) or sum(weights.values()) <= 0:
        return np.nan
    heights = [POSTURE_HEIGHTS[posture] for posture in postures]
    height = np.average(heights, weights=list(weights.values()))
    return float(np.clip(height, POSTURE_HEIGHTS["get down"], POSTURE_HEIGHTS["stand"]))


# ---- The state -----------------------------------------------------------------------------------


@dataclass
class Plan:
    """One robot's text command."""

    captions: list[str]  # the current one, then the pending ones
    blend: CaptionWeights = field(default_factory=dict)  # added to the current caption
    elapsed_steps: int = 0  # control steps since the current caption began


class CommandState:
    """What each robot has been commanded to do. Where commands conflict, the latest one wins."""

    def __init__(self, text_encoder: TextEncoder, env_count: int) -> None:
        self.text_encoder = text_encoder
        self.plans = [Plan(["stand"]) for _ in range(env_count)]
        self.targets = np.full((env_count, 4), np.nan)
        self.destinations = np.full((env_count, 2), np.nan)  # world x and y; NaN is none
        self.arrived = np.zeros(env_count, bool)
        self.waypoint_config = g1_control.WaypointConfig()
        self.waypoint_velocity = np.zeros((env_count, 3))  # at the latest control step
        self.latent_override: Tensor | None = None
        self.encode_phrase = cache(text_encoder.encode_phrase)
        self.parse_command = lru_cache(1024)(self.run_parser)

    # -- What is in force

    @property
    def has_destination(self) -> np.ndarray:
        return ~np.isnan(self.destinations[:, 0])

    def is_guided_to_move(self, index: int) -> bool:
        """Whether a destination or a nonzero velocity target requires a gait."""
        if not math.isnan(self.destinations[index, 0]):
            return not self.arrived[index]
        return any(abs(target) > 0 for target in self.targets[index, VELOCITY])

    def get_guided_caption(self, caption: str, index: int) -> str:
        """Guidance steers a gait but cannot start one, so it turns a pose into a walk."""
        legs, arms = split_caption(caption)
        if legs in STATIONARY_CAPTIONS and self.is_guided_to_move(index):
            walk = join_caption("walk", arms)
            return walk if walk in self.text_encoder.phrases else "walk"
        return caption

    def get_active_caption(self, index: int) -> str:
        return self.get_guided_caption(self.plans[index].captions[0], index)

    def get_caption_weights(self, index: int) -> CaptionWeights:
        """The active caption plus the blend, from the largest weight to the smallest."""
        weights = {self.get_active_caption(index): 1.0}
        for caption, weight in self.plans[index].blend.items():
            guided_caption = self.get_guided_caption(caption, index)
            weights[guided_caption] = weights.get(guided_caption, 0) + weight
        ordered = sorted(weights, key=weights.__getitem__, reverse=True)
        nonzero = {name: weights[name] for name in ordered if abs(weights[name]) > MIN_WEIGHT}
        return nonzero or {"stand": 1}

    def format_command(self, index: int) -> str:
        """Such as "walk, then jump up", or "0.70 stand + 0.30 squat down"."""
        if self.plans[index].blend:
            weights = self.get_caption_weights(index)
            terms = [f"{weight:.2f} {caption}" for caption, weight in weights.items()]
            return " + ".join(terms).replace("+ -", "- ")
        return ", then ".join([self.get_active_caption(index), *self.plans[index].captions[1:]])

    def get_targets(self, default_speeds: Sequence[float] | None = None) -> np.ndarray:
        """The user's targets (B, 4), with the velocity that leads to any destination.

        Given `default_speeds`, the captions' default targets fill in the rest.
        """
        targets = self.targets.copy()
        np.copyto(targets[:, VELOCITY], self.waypoint_velocity, where=self.has_destination[:, None])
        if default_speeds is None:
            return targets
        all_weights = map(self.get_caption_weights, range(len(self.plans)))
        defaults = [get_default_targets(weights, default_speeds) for weights in all_weights]
        return np.where(np.isnan(targets), defaults, targets)

    def get_latents(self) -> Tensor:
        """The unit text latents (B, 512)."""
        if self.latent_override is not None:
            return self.latent_override
        all_weights = map(self.get_caption_weights, range(len(self.plans)))
        return torch.stack([self.encode_blend(weights) for weights in all_weights])

    def encode_blend(self, weights: CaptionWeights) -> Tensor:
        if list(weights.values()) == [1]:
            return self.encode_phrase(*weights)
        terms = [weight * self.encode_phrase(caption) for caption, weight in weights.items()]
        return F.normalize(torch.stack(terms).sum(0), dim=0)

    # -- Text commands

    def run_parser(self, command: str, active_caption: str) -> tuple[str, ...]:
        """The captions that a command means, in order. No captions means no change."""
        import command_parser

        return tuple(command_parser.parse_command(command, active_caption, self.text_encoder))

    def interpret_command(self, command: str, index: int) -> tuple[str, ...]:
        """Parse a command relative to a robot's dominant caption. Changes no state."""
        dominant, *_ = self.get_caption_weights(index)
        return self.parse_command(command, dominant)

    def is_negated_by(self, caption: str, command: str) -> bool:
        """Whether `command` would stop the legs or the arms of `caption`."""
        try:
            captions = self.parse_command(command, caption)
        except InputError:
            return False
        return len(captions) == 1 and captions[0] in {"stand", *split_caption(caption)} - {caption}

    def set_commands(self, commands: Sequence[str]) -> None:
        """Apply one command to all robots, or one to each. If any is rejected, nothing changes."""
        if len(commands) == 1:
            commands = [*commands] * len(self.plans)
        if len(commands) != len(self.plans):
            raise InputError(f"expected 1 or {len(self.plans)} commands, got {len(commands)}")
        parsed = [self.interpret_command(command, index) for index, command in enumerate(commands)]
        for index, captions in enumerate(parsed):
            if not captions:
                self.drop_negated_captions(index, commands[index])
            elif len(captions) == 1 and self.changes_only_arms(index, captions[0]):
                self.set_arms(index, split_caption(captions[0])[1])
            else:
                self.start_plan(index, captions)

    def start_plan(self, index: int, captions: Sequence[str]) -> None:
        """Replace a robot's plan. This ends its destination and any conflicting targets."""
        self.plans[index] = Plan(list(captions))
        self.latent_override = None
        self.clear_destinations(index)
        legs, _ = split_caption(captions[0])
        self.targets[index, get_conflicting_targets(legs)] = np.nan

    def drop_negated_captions(self, index: int, command: str) -> None:
        """A command like "don't jump" leaves a walk unchanged, but cancels a pending jump."""
        plan = self.plans[index]
        pending = plan.captions[1:]
        plan.captions[1:] = [name for name in pending if not self.is_negated_by(name, command)]
        # It also ends a blend of which a jump is the lesser part.
        weights = self.get_caption_weights(index)
        dominant, *others = weights
        if any(weights[name] > 0 and self.is_negated_by(name, command) for name in others):
            self.start_plan(index, [dominant])

    def changes_only_arms(self, index: int, caption: str) -> bool:
        """Whether `caption` keeps a guided gait, as "stop waving" does on the way somewhere."""
        active_legs, active_arms = split_caption(self.get_active_caption(index))
        legs, arms = split_caption(caption)
        return self.is_guided_to_move(index) and legs == active_legs and arms != active_arms

    def set_arms(self, index: int, arms: str) -> None:
        legs, _ = split_caption(self.plans[index].captions[0])
        self.plans[index] = Plan([join_caption(legs if legs in GAITS else "stand", arms)])

    # -- Other commands

    def set_blend(self, terms: Sequence[tuple[str, str, float]]) -> None:
        """Add weight * (to - from) to the active caption for each (from, to, weight).

        An end is a caption, or "" for zero. No terms end the blend.
        """
        blend: dict[str, float] = {}
        for start, end, weight in terms:
            min_weight = -1 if start and end else 0
            g1_control.check_range(f"the weight from {start!r} to {end!r}", weight, min_weight, 1)
            for caption, signed_weight in ((start, -weight), (end, weight)):
                if caption and weight:
                    self.encode_phrase(caption)  # rejects one that the policy does not know
                    blend[caption] = blend.get(caption, 0) + signed_weight
        for plan in self.plans:
            plan.blend = blend
        if blend:
            self.drop_pending_captions()
            self.clear_destinations(self.arrived.copy())  # they would hold the robots in place

    def set_latents(self, latents: Tensor) -> None:
        """Condition on these text latents (B, 512) until the next text command, as DAgger does."""
        self.latent_override = latents

    def set_destinations(self, destinations: ArrayLike | None) -> None:
        """World positions, (2,) for all robots or (B, 2). They replace the velocity targets."""
        if destinations is None:
            self.clear_destinations(slice(None))
            return
        positions = require_finite("destinations", destinations)
        if positions.shape not in ((2,), (1, 2), self.destinations.shape):
            raise InputError(
                f"destinations has shape {positions.shape}; "
                f"expected (2,) or {self.destinations.shape}"
            )
        coordinate = np.abs(positions).max()
        g1_control.check_range("a destination's |x| or |y|", coordinate, 0, MAX_COORDINATE)
        self.set_blend([])
        self.drop_pending_captions()
        self.targets[:, VELOCITY] = np.nan
        self.destinations[:] = positions
        self.arrived[:] = False

    def clear_destinations(self, indices: int | slice | np.ndarray) -> None:
        self.destinations[indices] = np.nan
        self.arrived[indices] = False

    def drop_pending_captions(self) -> None:
        for plan in self.plans:
            del plan.captions[1:]

    # -- At each control step

    def advance_plans(self) -> None:
        """Count one control step, and start any pending caption that is due."""
        for index, plan in enumerate(self.plans):
            plan.elapsed_steps += 1
            if len(plan.captions) > 1 and plan.elapsed_steps > SEQUENCE_STEP_DURATION:
                self.start_plan(index, plan.captions[1:])

    def follow_destinations(self, qpos: ArrayLike | None) -> None:
        """Update the velocity toward each destination. A robot that arrives is told to stand."""
        if not self.has_destination.any():
            return
        if qpos is None:
            raise InputError("a destination needs the pose: call controller(observation, qpos)")
        qpos = require_finite("qpos", qpos)
        if qpos.ndim != 2 or len(qpos) != len(self.plans):
            raise InputError(f"qpos has shape {qpos.shape}; expected ({len(self.plans)}, 36)")
        config = self.waypoint_config
        relative_position = g1_control.compute_relative_position(self.destinations, qpos)
        arrived = g1_control.update_arrival(relative_position, self.arrived, config)
        for index in np.flatnonzero(arrived & ~self.arrived):
            self.plans[index] = Plan(["stand"])
        self.arrived = arrived
        self.waypoint_velocity = g1_control.compute_velocity_command(relative_position, config)
        self.waypoint_velocity[arrived] = 0
