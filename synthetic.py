"""Synthetic data, so that the models train with no download: road scenes and servo scripts.

Frames: x forward and y left of the car, in meters. A trajectory has 10 points a second.
Shapes: N scenes, H points of a future trajectory, F rows of a script, A columns.
Needs:  numpy, pillow; no sibling files.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

IMAGE_SIZE = 64  # pixels a side

# ---- Road scenes ---------------------------------------------------------------------------------

LANE_WIDTH = 3.5  # m
OBSTACLE_DISTANCE = 9.0  # m ahead of the car, in a fork
OBSTACLE_RADIUS = 1.2  # m
CAR_RADIUS = 0.9  # m
HISTORY_LENGTH = 8  # points
MANEUVER_LENGTH = 16  # points, so a lane change or a stop takes 1.6 s

HORIZON_ROW = 20  # the first image row that shows the ground
FOCAL_LENGTH = 40  # pixels
CAMERA_HEIGHT = 2.75  # m
SKY_COLOR_RANGE = (110, 160, 200), (190, 210, 255)
GRASS_COLOR_RANGE = (40, 100, 30), (110, 160, 80)
ASPHALT_COLOR_RANGE = (50, 50, 50), (70, 70, 70)
MARKING_COLOR = (235, 235, 235)
OBSTACLE_COLOR = (255, 60, 30)


class Maneuver(NamedTuple):
    prompts: list[str]
    lane_offset: int  # lanes to the left


MANEUVERS = {
    "keep lane": Maneuver(["keep lane", "stay in this lane", "follow the road", "keep going"], 0),
    "change left": Maneuver(
        ["change left", "move to the left lane", "take the left lane", "go left"], 1
    ),
    "change right": Maneuver(
        ["change right", "move to the right lane", "take the right lane", "go right"], -1
    ),
    "stop": Maneuver(["stop", "come to a stop", "brake now", "stop in this lane"], 0),
}


class DrivingScenes(NamedTuple):
    images: np.ndarray  # (N, height, width, 3) uint8
    prompts: list[str]
    history: np.ndarray  # (N, points, 2), ending at the car's current position
    future: np.ndarray  # (N, H, 2)
    clip_indices: list[int] | None = None  # scenes of one clip stay on one side of a split


def render_road(
    curvature: float, lane_center: float, rng: np.random.Generator, has_obstacle: bool = False
) -> np.ndarray:
    """Three lanes through a pinhole camera, in which a pixel's row gives its ground distance."""
    pixels = np.arange(IMAGE_SIZE, dtype=np.float32)
    rows_below_horizon = pixels[HORIZON_ROW:, None] - HORIZON_ROW + 2.5  # the view ends at 44 m
    x = FOCAL_LENGTH * CAMERA_HEIGHT / rows_below_horizon
    pixel_width = x / FOCAL_LENGTH  # m
    y = ((IMAGE_SIZE - 1) / 2 - pixels) * pixel_width
    lateral_distance = np.abs(y - lane_center - curvature * x**2 / 2)  # from the lane's center

    def compute_coverage(depth_inside_shape: np.ndarray) -> np.ndarray:
        """Antialiasing, which keeps sub-pixel positions visible."""
        return np.clip(depth_inside_shape / pixel_width + 0.5, 0, 1)[..., None]

    darkest, lightest = zip(SKY_COLOR_RANGE, GRASS_COLOR_RANGE, ASPHALT_COLOR_RANGE, strict=True)
    sky_color, grass_color, asphalt_color = rng.uniform(darkest, lightest)
    asphalt = compute_coverage(1.5 * LANE_WIDTH - lateral_distance)
    ground = grass_color + asphalt * (asphalt_color - grass_color)

    marking_half_width = 0.08 + pixel_width / 3  # m; widened with distance, to stay visible
    marking = compute_coverage(marking_half_width - np.abs(lateral_distance - LANE_WIDTH / 2))
    ground += marking * (MARKING_COLOR - ground)
    if has_obstacle:
        distance = np.hypot(lateral_distance, x - OBSTACLE_DISTANCE)
        ground += compute_coverage(OBSTACLE_RADIUS - distance) * (OBSTACLE_COLOR - ground)
    sky = np.broadcast_to(sky_color, (HORIZON_ROW, IMAGE_SIZE, 3))
    return np.concatenate([sky, ground]).astype(np.uint8)


def make_straight_history(speed: np.ndarray) -> np.ndarray:
    """Past points (N, HISTORY_LENGTH, 2) of cars at a constant speed (N, 1), in m a step."""
    x = speed * np.arange(1 - HISTORY_LENGTH, 1)
    return x[..., None] * (1, 0)


def apply_smoothstep(progress: np.ndarray) -> np.ndarray:
    progress = progress.clip(0, 1)
    return 3 * progress**2 - 2 * progress**3


def generate_roads(
    count: int, seed: int | list[int], maneuver: str | None = None, point_count: int = 16
) -> DrivingScenes:
    """Only the image shows the curvature, the prompt the maneuver, and the history the speed."""
    rng = np.random.default_rng(seed)
    curvature = rng.uniform(-0.012, 0.012, count)  # 1/m
    lane_center = rng.uniform(-1, 1, count)  # m to the left of the car
    speed = rng.uniform(1, 2, (count, 1))  # m a step: 36 to 72 km/h
    images = [render_road(*road, rng) for road in zip(curvature, lane_center, strict=True)]
    names = np.array([maneuver] * count) if maneuver else rng.choice(list(MANEUVERS), count)
    maneuvers = [MANEUVERS[name] for name in names]
    prompts = [choices[rng.integers(len(choices))] for choices, _ in maneuvers]

    progress = np.arange(1, point_count + 1) / MANEUVER_LENGTH
    speed_fraction = np.where(names[:, None] == "stop", (1 - progress).clip(min=0), 1)
    x = (speed * speed_fraction).cumsum(1)
    lane_offsets = np.array([lane_offset for _, lane_offset in maneuvers])
    target_y = lane_center + LANE_WIDTH * lane_offsets
    y = curvature[:, None] * x**2 / 2 + target_y[:, None] * apply_smoothstep(progress)
    future = np.stack([x, y], axis=-1)
    return DrivingScenes(np.stack(images), prompts, make_straight_history(speed), future)


def generate_forks(count: int, seed: int | list[int], point_count: int = 16) -> DrivingScenes:
    """An obstacle is straight ahead, and the driver passes it on a random side.

    The distribution is bimodal: both sides are correct, and their mean is a collision. Regression
    predicts that mean, and flow matching does not.
    """
    rng = np.random.default_rng(seed)
    speed = rng.uniform(0.8, 1.2, (count, 1))  # m a step
    images = [render_road(0, 0, rng, has_obstacle=True) for _ in range(count)]
    prompts = ["pass the obstacle"] * count
    x = speed * np.arange(1, point_count + 1)
    target_y = rng.choice([-LANE_WIDTH, LANE_WIDTH], (count, 1))
    y = target_y * apply_smoothstep(x / OBSTACLE_DISTANCE)
    future = np.stack([x, y], axis=-1)
    return DrivingScenes(np.stack(images), prompts, make_straight_history(speed), future)


def classify_passing_side(trajectories: np.ndarray) -> np.ndarray:
    """For trajectories (N, H, 2) through a fork: 1 is left, -1 right, 0 a collision or a stop."""
    offsets = trajectories - (OBSTACLE_DISTANCE, 0)
    distances = np.linalg.norm(offsets, axis=2)
    is_clear = distances.min(1) > OBSTACLE_RADIUS + CAR_RADIUS
    has_passed = offsets[:, -1, 0] > 0
    closest_offsets = offsets[np.arange(len(trajectories)), distances.argmin(1)]
    return np.where(is_clear & has_passed, np.sign(closest_offsets[:, 1]), 0)


def make_single_road(point_count: int = 16) -> DrivingScenes:
    """One fixed scene with a gentle left curve: the sample for the overfitting check."""
    green = np.linspace(45, 135, 160)
    blue = np.linspace(120, 35, 96)[:, None]
    image = Image.fromarray(np.dstack(np.broadcast_arrays(35, green, blue)).astype(np.uint8))
    drawing = ImageDraw.Draw(image)
    drawing.polygon((58, 95, 75, 48, 85, 48, 105, 95), fill="#37373c")  # the road
    drawing.line((80, 53, 80, 90), fill="#f0dc50", width=2)  # its center line
    past_x = np.arange(1.0 - HISTORY_LENGTH, 1)
    future_x = np.linspace(1, 32, point_count)
    history = np.column_stack([past_x, past_x / 100])
    future = np.column_stack([future_x, future_x**2 / 500])
    return DrivingScenes(np.array(image)[None], ["keep lane"], history[None], future[None])


# ---- Servo scripts -------------------------------------------------------------------------------

# A quadruped: two servos in each leg, the head's pan and tilt, a tone, and the row's duration.
SERVO_COUNT = 10
SERVO_COLUMNS = [f"s{number}.A" for number in range(1, SERVO_COUNT + 1)] + ["spk.F", "spk.delay"]
HEAD_COLUMNS = slice(8, 10)
REST_POSE = np.array([45, 30] * 4 + [90, 90, 10, 50.0])


def generate_servo_script(rng: np.random.Generator) -> np.ndarray:
    """Rows (F, 12) for the quadruped: a gait, a ramp to another pose, or repeated keyframes."""
    time = np.arange(rng.integers(12, 40))[:, None]
    amplitude = rng.uniform(5, 28)  # degrees
    directions = rng.choice([0, 1, -1], SERVO_COUNT, p=[0.2, 0.4, 0.4])
    motion: np.ndarray
    match rng.choice(["gait", "ramp", "keyframes"]):
        case "gait":
            period = rng.integers(6, 24)
            phases = rng.integers(4, size=SERVO_COUNT) / 4
            motion = np.sin(2 * np.pi * (time / period + phases))
        case "ramp":
            motion = np.minimum(time / rng.integers(5, 20), 1)
        case _:
            period = rng.integers(2, 5)
            keyframes = rng.integers(-1, 2, (period, SERVO_COUNT))
            motion = keyframes[time[:, 0] % period]
    rows = np.tile(REST_POSE, (len(time), 1))
    rows[:, :SERVO_COUNT] += amplitude * directions * motion
    rows[:, -1] = rng.choice([20.0, 50.0, 100.0, 200.0])  # the delay
    return rows.round().astype(np.float32)


def generate_keyframe_cycle(rng: np.random.Generator, column_count: int) -> np.ndarray:
    """One period (F, A) of normalized keyframes. In each, only some of the servos move."""
    period = rng.integers(2, 5) if rng.random() < 0.25 else rng.integers(5, 12)
    poses = rng.uniform(-1, 1, (period, column_count))
    is_rounded = rng.random(poses.shape) < 0.5  # written scripts reuse a few round values
    poses = 1.5 * np.where(is_rounded, poses.round(), poses)
    is_moving = rng.random(poses.shape) < rng.uniform(0.3, 0.9)
    last_move_indices = np.maximum.accumulate(np.where(is_moving, np.arange(period)[:, None], 0))
    return np.take_along_axis(poses, last_move_indices, axis=0)


def generate_normalized_script(
    rng: np.random.Generator, column_count: int, min_row_count: int
) -> np.ndarray:
    """Normalized rows (F, A) for any robot: a gait, a ramp, or repeated keyframes."""
    time = np.arange(rng.integers(min_row_count, min_row_count + 18))
    match rng.choice(["gait", "ramp", "keyframes", "keyframes"]):  # half are keyframes
        case "gait":
            period = rng.integers(8, 30)
            phases = rng.random(column_count)
            motion = np.sin(2 * np.pi * (time[:, None] / period + phases))
        case "ramp":
            motion = np.minimum(time[:, None] / rng.integers(5, 20), 1)
        case _:
            keyframes = generate_keyframe_cycle(rng, column_count)
            motion = keyframes[time % len(keyframes)]
    amplitudes = rng.uniform(0.3, 1.5, column_count)
    directions = rng.choice([0, 1, -1], column_count)
    offset_std = rng.choice([0, 0.7])  # half of the scripts move around the rest pose
    offsets = rng.normal(0, offset_std, column_count)
    return (offsets + amplitudes * directions * motion).astype(np.float32)


def generate_ball_tracking(
    rng: np.random.Generator, row_count: int = 30
) -> tuple[np.ndarray, np.ndarray]:
    """Images (F, 64, 64, 3) of a ball at random positions, and rows (F, 12) that aim the head."""
    images = []
    rows = np.tile(REST_POSE, (row_count, 1))
    for row in rows:
        wall_color = tuple(rng.integers(60, 130, 3).tolist())
        ball_position = rng.uniform(6, IMAGE_SIZE - 6, 2)
        floor_color = tuple(rng.integers(20, 60, 3).tolist())
        image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), wall_color)
        drawing = ImageDraw.Draw(image)
        drawing.rectangle((0, 40, IMAGE_SIZE, IMAGE_SIZE), fill=floor_color)
        drawing.circle(tuple(ball_position), 5, fill="#ff7820")
        images.append(np.array(image))
        row[HEAD_COLUMNS] -= np.round(ball_position - IMAGE_SIZE / 2)  # one degree a pixel
    return np.array(images), rows.astype(np.float32)
