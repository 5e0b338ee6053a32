"""Meta-World MT50 as this project runs it: 50 prompts, one camera and each task's scripted expert.

Paper:  Meta-World (arXiv:1910.10897).
Needs:  the venv of requirements-metaworld.txt; robot_data.py and what it needs.
"""

import os
import sys
import warnings

import numpy as np
from PIL import Image

from dataset_metadata import DatasetFeatures
from errors import InputError
from robot_data import Episode

# Each task's prompt, by difficulty. The prompts are model-written.
TIERS = {
    "easy": {
        "button-press": "press the button",
        "button-press-topdown": "press the button down",
        "button-press-topdown-wall": "press down behind the wall",
        "button-press-wall": "press button behind the wall",
        "coffee-button": "start the coffee machine",
        "dial-turn": "turn the dial",
        "door-close": "close the door",
        "door-lock": "lock the door",
        "door-open": "open the door",
        "door-unlock": "unlock the door",
        "drawer-close": "close the drawer",
        "drawer-open": "open the drawer",
        "faucet-close": "close the faucet",
        "faucet-open": "open the faucet",
        "handle-press": "press the handle",
        "handle-press-side": "press the sideways handle",
        "handle-pull": "pull the handle up",
        "handle-pull-side": "pull the sideways handle up",
        "lever-pull": "raise the lever",
        "peg-unplug-side": "unplug the peg",
        "plate-slide": "slide the plate in",
        "plate-slide-back": "slide the plate out",
        "plate-slide-back-side": "slide the plate out sideways",
        "plate-slide-side": "slide the plate in sideways",
        "reach": "reach the goal",
        "reach-wall": "reach over the wall",
        "window-close": "close the window",
        "window-open": "open the window",
    },
    "medium": {
        "basketball": "dunk the basketball",
        "bin-picking": "move the cube between bins",
        "box-close": "put the lid on",
        "coffee-pull": "pull the mug out",
        "coffee-push": "push the mug in",
        "hammer": "hammer the nail",
        "peg-insert-side": "insert the peg",
        "push-wall": "push puck around the wall",
        "soccer": "score with the ball",
        "sweep": "sweep the cube away",
        "sweep-into": "sweep it into the hole",
    },
    "hard": {
        "assembly": "put nut onto the peg",
        "hand-insert": "lower it into the hole",
        "pick-out-of-hole": "lift puck from the hole",
        "pick-place": "carry puck to the goal",
        "push": "push puck to the goal",
        "push-back": "bring the puck back",
    },
    "very_hard": {
        "disassemble": "take nut off the peg",
        "pick-place-wall": "carry puck over the wall",
        "shelf-place": "put it on the shelf",
        "stick-pull": "pull the thermos by stick",
        "stick-push": "push the thermos by stick",
    },
}
PROMPTS = {task: prompt for tier in TIERS.values() for task, prompt in tier.items()}
TASK_INDICES = {task: index for index, task in enumerate(PROMPTS)}

MAX_STEPS = 400
FEATURES = DatasetFeatures(
    cameras=("observation.images.corner2", "observation.images.corner2_hand"),  # of one frame
    state_keys=("observation.state",),
    state_names=("x", "y", "z", "gap"),
    action_names=("dx", "dy", "dz", "grip"),
    rate=80,
)

CAMERA_NAME = "corner2"
CAMERA_POSITION = (0.75, 0.075, 0.7)  # m, as in LeRobot: closer than Meta-World's default
CROP_CENTER = np.array([-0.25, 0.1875])  # on the table, where the full view spans -1 to 1
CROP_HALF_WIDTH = 0.625
FRAME_SIZE = 128  # pixels a side, of that crop
IMAGE_SIZE = 64  # of each of the two images that are made from a frame
CLOSE_UP_SIZE = 40  # pixels of the frame
CLOSE_UP_OFFSET = np.array([0, 0, -0.09])  # m from the hand to just below the fingertips
SUPERSAMPLING = 2  # in software rendering, this is faster than multisampling
HIDDEN_MESHES = ["pedestal", "base", "l0", "head"]  # outside the crop, with 40% of the triangles
HIDDEN_GEOM_GROUP = 5  # MuJoCo does not draw it by default

INSTALL_ADVICE = "in a venv of its own, run: pip install -r requirements-metaworld.txt"
OPENGL_ERROR = "cannot render; with no display, run: apt install libosmesa6"


def import_metaworld() -> None:
    """Select an OpenGL backend and import the simulator, or raise InputError with the remedy."""
    if sys.platform == "linux" and not os.getenv("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "osmesa")
    os.environ.setdefault("LP_NUM_THREADS", "0")  # each process renders on its own core
    try:
        import metaworld  # noqa: F401
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is not installed; {INSTALL_ADVICE}") from error
    except (ImportError, AttributeError, RuntimeError) as error:  # PyOpenGL found no library
        raise InputError(f"{OPENGL_ERROR} ({error})") from error


class MetaWorldEnv:
    """One task's simulator, camera and scripted expert. close() it after use."""

    def __init__(self, task: str) -> None:
        import_metaworld()
        import mujoco
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE
        from metaworld.policies import ENV_POLICY_MAP

        warnings.simplefilter("ignore")  # the experts warn that their actions will be clipped
        self.expert = ENV_POLICY_MAP[f"{task}-v3"]()
        # The goal is observable for the expert's sake. get_state() does not include it.
        self.env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{task}-v3-goal-observable"](seed=0)
        self.env._freeze_rand_vec = False  # otherwise every episode has the same layout
        self.env.seeded_rand_vec = True

        model = self.env.model
        if task.startswith("stick"):  # under the native collider, their thermos drifts untouched
            model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_NATIVECCD)
        model.camera(CAMERA_NAME).pos = CAMERA_POSITION
        hidden_mesh_ids = [model.mesh(name).id for name in HIDDEN_MESHES]
        is_mesh = model.geom_type == mujoco.mjtGeom.mjGEOM_MESH
        model.geom_group[is_mesh & np.isin(model.geom_dataid, hidden_mesh_ids)] = HIDDEN_GEOM_GROUP
        model.vis.quality.offsamples = 0
        render_size = SUPERSAMPLING * FRAME_SIZE
        try:
            self.renderer = mujoco.Renderer(model, render_size, render_size)
        except Exception as error:  # each OpenGL backend has its own error types
            raise InputError(f"{OPENGL_ERROR} ({error})") from error
        self.renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        self.renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False

    def close(self) -> None:
        self.renderer.close()

    def reset(self, seed: list[int]) -> None:
        self.env.seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        self.privileged_observation, _ = self.env.reset()  # with object and goal positions

    def step(self, action: np.ndarray) -> bool:
        """Apply an action, and return whether the task's own success test passes."""
        self.privileged_observation, *_, info = self.env.step(action)
        return bool(info["success"])

    def get_state(self) -> np.ndarray:
        """(4,): the hand's position in m, and the gripper's opening from 0 to 1."""
        return self.privileged_observation[:4].astype(np.float32)

    def compute_expert_action(self) -> np.ndarray:
        return self.expert.get_action(self.privileged_observation.copy()).clip(-1, 1)

    def render_frame(self) -> np.ndarray:
        """uint8 (128, 128, 3). Narrowing the frustum renders only the crop."""
        self.renderer.update_scene(self.env.data, CAMERA_NAME)
        center_x, center_y = CROP_CENTER
        for gl_camera in self.renderer.scene.camera:  # a stereo pair
            half_height = gl_camera.frustum_top
            gl_camera.frustum_center = half_height * center_x
            gl_camera.frustum_bottom = half_height * (center_y - CROP_HALF_WIDTH)
            gl_camera.frustum_top = half_height * (center_y + CROP_HALF_WIDTH)
        frame = Image.fromarray(self.renderer.render()).reduce(SUPERSAMPLING)
        return np.array(frame.transpose(Image.Transpose.ROTATE_180))  # the camera is upside down

    def project_point(self, point: np.ndarray) -> np.ndarray:
        """The pixel (2,) of a frame at which a world point (3,) appears."""
        camera = self.env.data.camera(CAMERA_NAME)
        in_camera_frame = (point - camera.xpos) @ camera.xmat.reshape(3, 3)  # it looks along -z
        half_height = np.tan(np.radians(self.env.model.camera(CAMERA_NAME).fovy / 2))
        in_full_view = in_camera_frame[:2] / -in_camera_frame[2] / half_height
        right, up = (in_full_view - CROP_CENTER) / CROP_HALF_WIDTH
        return FRAME_SIZE / 2 * np.array([1 - right, 1 + up])  # after the rotation by 180 degrees

    def make_images(self, frame: np.ndarray) -> np.ndarray:
        """(2, 64, 64, 3): the whole frame, and a close-up of the hand, located by the state.

        In the close-up, a grasp looks the same anywhere on the table, as it does to a wrist camera.
        So 50 layouts are 50 examples of one grasp, not one example each of 50 grasps.
        """
        center = self.project_point(self.get_state()[:3] + CLOSE_UP_OFFSET)
        box = *(center - CLOSE_UP_SIZE / 2), *(center + CLOSE_UP_SIZE / 2)
        image = Image.fromarray(frame)
        size = IMAGE_SIZE, IMAGE_SIZE
        close_up = image.transform(size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR)
        return np.stack([np.array(image.reduce(FRAME_SIZE // IMAGE_SIZE)), np.array(close_up)])


# ---- Demonstrations ------------------------------------------------------------------------------

FRAME_STRIDE = 4  # steps. A frame costs as much as 20 steps, and consecutive ones hardly differ.
STEPS_AFTER_SUCCESS = 12  # without them, a policy learns to stop just short of the goal
MAX_ATTEMPTS = 100  # layouts to try for one episode, since the experts sometimes fail


def record_episode(env: MetaWorldEnv, prompt: str) -> Episode | None:
    """The expert's episode from the current state, or None if it fails."""
    frames, states, actions = [], [], []
    success_step = None
    for step in range(MAX_STEPS):
        if step % FRAME_STRIDE == 0:
            frames.append(env.make_images(env.render_frame()))
        action = env.compute_expert_action()
        states.append(env.get_state())
        actions.append(action)
        if env.step(action) and success_step is None:
            success_step = step
        if success_step is not None and step + 1 == success_step + STEPS_AFTER_SUCCESS:
            break
    if success_step is None:
        return None
    frame_indices = np.arange(0, len(actions), FRAME_STRIDE)
    prompts = [prompt] * len(actions)
    return Episode(np.stack(frames), np.stack(states), np.stack(actions), prompts, frame_indices)


def record_success(env: MetaWorldEnv, task: str, seed: list[int]) -> Episode:
    for attempt in range(MAX_ATTEMPTS):
        env.reset([*seed, attempt])
        if episode := record_episode(env, PROMPTS[task]):
            return episode
    raise RuntimeError(f"Meta-World's expert failed {task} in {MAX_ATTEMPTS} layouts")
