"""A pinhole camera that renders MuJoCo scenes by ray casting, so it needs no OpenGL and no GPU.

One ray per pixel finds the surface. A second, from there toward the light, finds the shadow.

Shapes: B parallel environments, N pixels.
Needs:  numpy, mujoco.
"""

from dataclasses import dataclass
from functools import cached_property

import mujoco
import numpy as np
from mujoco.batch import Batch

LIGHT_DIRECTION = np.array([0.35, -0.45, 0.82])  # a unit vector toward the light
AMBIENT_LIGHT = 0.55
DIFFUSE_LIGHT = 0.5
SKY_COLOR = np.array([0.90, 0.94, 0.98], np.float32)
NEAR_PLANE = 1e-3  # in focal lengths; nearer points do not project
SHADOW_RANGE = 1.8  # m of depth around the target. Shadow rays are not cast beyond it, for speed.
SHADOW_BIAS = 1e-4  # m above the surface, so that a shadow ray does not hit its own origin
DARK_TILE_BRIGHTNESS = 0.88
FOG_START = 4.2  # m. Fog hides distant floor tiles, which would alias.
FOG_LENGTH = 14.0  # m from there to full opacity


@dataclass(frozen=True)
class Camera:
    """It looks at a target point from a fixed offset, with +z up in the image."""

    offset: tuple[float, float, float]  # m, from the target to the camera
    width: int = 64
    height: int = 64
    field_of_view: float = 40.0  # degrees, vertical
    tile_size: float = 0.0  # m, of the floor's checkerboard; 0 disables it and the fog

    @cached_property
    def pixel_to_world(self) -> np.ndarray:
        """(3, 3): (x, y, 1) @ this is the direction of the pixel x, y from the image's center."""
        forward = -np.array(self.offset) / np.linalg.norm(self.offset)
        right = np.cross(forward, (0, 0, 1)) / np.linalg.norm(forward[:2])
        down = np.cross(forward, right)
        focal_length = self.height / 2 / np.tan(np.radians(self.field_of_view) / 2)  # pixels
        return np.array([right, down, focal_length * forward])

    @cached_property
    def ray_directions(self) -> np.ndarray:
        """(N, 3): a unit vector through the center of each pixel."""
        row, column = np.indices((self.height, self.width)).reshape(2, -1) + 0.5
        pixels = np.c_[column - self.width / 2, row - self.height / 2, np.ones(len(row))]
        directions = pixels @ self.pixel_to_world
        return directions / np.linalg.norm(directions, axis=1, keepdims=True)

    def project(self, points: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Pixel coordinates (..., 2) of world points (..., 3); NaN for those behind the camera."""
        homogeneous = (points - target - self.offset) @ np.linalg.inv(self.pixel_to_world)
        depth = np.where(homogeneous[..., 2:] > NEAR_PLANE, homogeneous[..., 2:], np.nan)
        return homogeneous[..., :2] / depth + (self.width / 2, self.height / 2)

    def render(
        self, batch: Batch, target: np.ndarray, env_ids: np.ndarray | None = None
    ) -> np.ndarray:
        """uint8 images (B, height, width, 3) of all environments in `batch`, or of `env_ids`."""
        origin = np.reshape(target, (-1, 1, 3)) + self.offset
        distance, geom_id, normal = batch.ray(origin, self.ray_directions, ids=env_ids, normal=True)
        hit_points = origin + distance[..., None] * self.ray_directions  # (B, N, 3)
        is_hit = geom_id >= 0  # (B, N)

        # Lambertian shading, with no diffuse light where a moving body blocks it.
        diffuse = np.maximum(normal @ LIGHT_DIRECTION, 0).astype(np.float32)
        is_in_range = np.abs(distance - np.linalg.norm(self.offset)) < SHADOW_RANGE
        needs_shadow_ray = (is_hit & is_in_range).any(0)  # (N,)
        shadow_origins = (hit_points + SHADOW_BIAS * normal).compress(needs_shadow_ray, axis=1)
        _, occluder_id = batch.ray(shadow_origins, LIGHT_DIRECTION, flg_static=False, ids=env_ids)
        diffuse[:, needs_shadow_ray] = np.where(occluder_id < 0, diffuse[:, needs_shadow_ray], 0)
        brightness = AMBIENT_LIGHT + DIFFUSE_LIGHT * diffuse

        sky_weight = (~is_hit).astype(np.float32)
        if self.tile_size:
            tile_indices = np.floor(hit_points[..., :2] / self.tile_size).astype(int)
            is_dark_tile = tile_indices.sum(-1) % 2 == 1
            is_floor = batch.model.geom_type[geom_id] == int(mujoco.mjtGeom.mjGEOM_PLANE)
            brightness[is_floor & is_dark_tile] *= DARK_TILE_BRIGHTNESS
            sky_weight += np.clip((distance - FOG_START) / FOG_LENGTH, 0, 1)

        color = batch.model.geom_rgba[:, :3].take(geom_id, axis=0) * brightness[..., None]
        color += (SKY_COLOR - color) * sky_weight[..., None]
        return (255 * color.clip(0, 1)).astype(np.uint8).reshape(-1, self.height, self.width, 3)
