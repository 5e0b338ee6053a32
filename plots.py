"""Figures and GIFs from numpy arrays: curves, action chunks and masks. None needs a display.

Shapes: N items, K sampled chunks, H steps in a chunk, A action dimensions, C cameras, T tokens,
        F frames of a sequence.
Needs:  numpy, pillow, matplotlib; file_io.py.
"""

import io
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageColor, ImageDraw

from file_io import open_atomically

if TYPE_CHECKING:  # functions import matplotlib themselves, so that importing this file is fast
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure
    from matplotlib.lines import Line2D

TRUE_COLOR = "#222222"
PREDICTED_COLOR = "#f0641e"
REFERENCE_COLOR = "#2878c8"  # baselines, validation errors and targets
MASKED_COLOR = "#f5f5f5"

type Series = Mapping[str, tuple[ArrayLike, np.ndarray]]  # label: x (N,) and values (N, columns)


def create_figure(width: float, height: float) -> Figure:
    """A figure of that size in inches, without pyplot's global state."""
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=90, layout="constrained")


def save_figure(figure: Figure, path: Path) -> None:
    with open_atomically(path) as file:
        figure.savefig(file, format="png")


def draw_image(axes: Axes, image: np.ndarray, title: str, title_columns: int = 28) -> None:
    axes.imshow(image)
    # A title may be a user's prompt, in which "$" must not start a formula.
    axes.set_title(textwrap.fill(title, title_columns), parse_math=False, fontsize=10)
    axes.axis("off")


# ---- Line plots ----------------------------------------------------------------------------------

PANELS_PER_ROW = 4
MAX_PANEL_COUNT = 64
PANEL_HEIGHT = 1.7  # inches
MAX_MARKED_POINT_COUNT = 60  # on a longer line, the markers of single points would overlap


def plot_training_curve(path: Path, losses: Sequence[float], label: str) -> None:
    """One loss per step, on a log scale."""
    figure = create_figure(7, 3.4)
    axes = figure.subplots()
    axes.semilogy(losses, color=PREDICTED_COLOR, linewidth=0.7)
    axes.set(xlabel="step", ylabel=label)
    save_figure(figure, path)


def plot_line_groups(
    path: Path,
    x: ArrayLike,
    groups: Mapping[str, Mapping[str, ArrayLike]],
    x_label: str,
    y_label: str,
) -> None:
    """One panel per group. `groups` maps a panel's title to the label and values of each line."""
    figure = create_figure(1 + 4.5 * len(groups), 3.6)
    panels = figure.subplots(1, len(groups), squeeze=False, sharey=True)[0]
    for axes, (title, lines) in zip(panels, groups.items(), strict=True):
        for label, values in lines.items():
            axes.plot(x, values, label=label)
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
        axes.label_outer()
        axes.legend()
    save_figure(figure, path)


def draw_column(axes: Axes, title: str, series: Series, column: int) -> None:
    colors = (TRUE_COLOR, PREDICTED_COLOR, REFERENCE_COLOR)
    for index, (label, (x, values)) in enumerate(series.items()):
        marker = "." if len(values) < MAX_MARKED_POINT_COUNT else ""
        color = colors[index]
        layer = 1 if color == REFERENCE_COLOR else 2  # the baseline must not hide the other two
        axes.plot(
            x, values[:, column], color=color, label=label, marker=marker, linewidth=1, zorder=layer
        )
    axes.set_title(title, parse_math=False, fontsize=9)
    axes.ticklabel_format(useOffset=False)


def draw_columns(figure: SubFigure, titles: Sequence[str], series: Series) -> None:
    row_count = math.ceil(len(titles) / PANELS_PER_ROW)
    panels = figure.subplots(row_count, min(len(titles), PANELS_PER_ROW), squeeze=False).ravel()
    for column, title in enumerate(titles):
        draw_column(panels[column], title, series, column)
    for unused_axes in panels[len(titles) :]:
        unused_axes.axis("off")
    panels[0].legend(fontsize=8)


def plot_columns(
    path: Path,
    titles: Sequence[str],
    series: Series,
    x_label: str = "row",
    camera_images: Mapping[str, np.ndarray] | None = None,
) -> None:
    """One panel per column, below a strip of images (F, size, size, 3) for each camera.

    `series` has up to three entries, in this order: the truth, the prediction and a baseline.
    """
    titles = titles[:MAX_PANEL_COUNT]
    camera_images = camera_images or {}
    grid_height = PANEL_HEIGHT * math.ceil(len(titles) / PANELS_PER_ROW) + 0.4
    heights = [PANEL_HEIGHT] * len(camera_images) + [grid_height]
    figure = create_figure(12, sum(heights))
    *strips, grid = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights).flat
    for strip, (camera, images) in zip(strips, camera_images.items(), strict=True):
        title = f"{camera}, from start to end"
        draw_image(strip.subplots(), np.hstack(list(images)), title, title_columns=120)
    draw_columns(grid, titles, series)
    grid.supxlabel(x_label)
    save_figure(figure, path)


# ---- Figures of π0 and the Delta-IDM -------------------------------------------------------------

PLOTTED_ACTION_COUNT = 4


def draw_trajectories(
    axes: Axes, chunks: np.ndarray, color: str, linestyle: str = "-", linewidth: float = 1.5
) -> list[Line2D]:
    """Chunks of XY displacements (K, H, 2), seen from above: x is vertical and y horizontal."""
    positions = np.pad(chunks.cumsum(1), [(0, 0), (1, 0), (0, 0)])  # each starts at the origin
    x, y = positions.T
    axes.set(xlabel="to the left (m)", ylabel="ahead (m)")
    return axes.plot(y, x, color=color, linestyle=linestyle, linewidth=linewidth)


def plot_action_chunks(
    path: Path,
    images: np.ndarray,  # (N, C, size, size, 3); only the first camera is shown
    prompts: Sequence[str],
    true_chunks: np.ndarray,  # (N, H, A)
    sampled_chunks: np.ndarray,  # (K, N, H, A)
    is_trajectory: bool,
) -> None:
    """For each of N observations, its image above the true chunk and K sampled ones."""
    figure = create_figure(2.7 * len(prompts), 5.4)
    top, bottom = figure.subplots(2, len(prompts), squeeze=False, sharex="row", sharey="row")
    plotted_actions = true_chunks.std(1).mean(0).argsort()[-PLOTTED_ACTION_COUNT:]
    for index, axes in enumerate(bottom):
        image = images[index, 0] if images.shape[1] else np.full((1, 1, 3), 255)
        draw_image(top[index], image, f'"{prompts[index]}"')
        samples = sampled_chunks[:, index]
        if is_trajectory:
            sampled_lines = draw_trajectories(axes, samples, PREDICTED_COLOR)
            true_lines = draw_trajectories(axes, true_chunks[[index]], TRUE_COLOR, ":")
        else:
            sampled_values = np.hstack(list(samples[..., plotted_actions]))
            true_values = true_chunks[index][:, plotted_actions]
            sampled_lines = axes.plot(sampled_values, color=PREDICTED_COLOR)
            true_lines = axes.plot(true_values, color=TRUE_COLOR, linestyle=":")
            axes.set(xlabel="step", ylabel="actions that vary most")
        axes.label_outer()
    bottom[0].legend([true_lines[0], sampled_lines[0]], ["true", "sampled"])
    if is_trajectory:
        y_limit = 1.15 * max(1, *np.abs(bottom[0].get_xlim()))
        bottom[0].set_xlim(y_limit, -y_limit)  # reversed, since +y is to the left
    save_figure(figure, path)


def animate_flow(
    path: Path,
    euler_iterates: np.ndarray,  # (Euler steps + 1, K, H, 2), from noise to trajectories
    one_step_chunks: np.ndarray,  # (K, H, 2): where a single Euler step takes the same noise
    obstacle_distance: float,
    obstacle_radius: float,
) -> None:
    """A GIF that compares integrating the flow in many Euler steps and in one."""
    from matplotlib.patches import Circle

    step_count = len(euler_iterates) - 1
    frames = []
    for step, iterate in enumerate(euler_iterates):
        time = step / step_count
        one_step_iterate = (1 - time) * euler_iterates[0] + time * one_step_chunks
        chunks_by_title = {
            f"{step_count} Euler steps: t = {time:.1f}": iterate,
            "1 Euler step: the mean": one_step_iterate,
        }
        figure = create_figure(7, 4.2)
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        for axes, (title, chunks) in zip(panels, chunks_by_title.items(), strict=True):
            center = (0, obstacle_distance)
            axes.add_patch(Circle(center, obstacle_radius, color=TRUE_COLOR, label="obstacle"))
            draw_trajectories(axes, chunks, PREDICTED_COLOR, linewidth=0.8)
            axes.set(title=title, xlim=(7, -7), ylim=(-0.5, 19))
            axes.label_outer()
        panels[0].legend(loc="lower left")
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png")
        frames.append(Image.open(buffer).convert("RGB"))
    save_gif(path, frames[:1] * 2 + frames + frames[-1:] * 6, fps=4)  # it pauses at both ends


def plot_attention_mask(path: Path, mask: ArrayLike, block_lengths: Mapping[str, int]) -> None:
    """A mask (T, T) of queries by keys. `block_lengths` names each run of tokens, in order."""
    from matplotlib.patches import Patch

    figure = create_figure(5.6, 5.6)
    axes = figure.subplots()
    attended_rgb = ImageColor.getrgb(PREDICTED_COLOR)
    masked_rgb = ImageColor.getrgb(MASKED_COLOR)
    axes.imshow(np.where(np.asarray(mask)[..., None], attended_rgb, masked_rgb))

    lengths = {name: length for name, length in block_lengths.items() if length}
    edges = np.cumsum([0, *lengths.values()]) - 0.5
    for edge in edges:
        axes.axvline(edge, color=TRUE_COLOR, linewidth=0.6)
        axes.axhline(edge, color=TRUE_COLOR, linewidth=0.6)
    centers = (edges[1:] + edges[:-1]) / 2
    axes.set_xticks(centers, list(lengths), rotation=90)
    axes.set_yticks(centers, list(lengths))
    axes.set(xlabel="key: the token attended to", ylabel="query: the token that attends")
    handles = [
        Patch(color=PREDICTED_COLOR, label="may attend"),
        Patch(color=MASKED_COLOR, label="masked"),
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, facecolor="#dddddd")
    save_figure(figure, path)


def plot_frame_difference(
    path: Path, first_frame: np.ndarray, last_frame: np.ndarray, frame_offset: int
) -> None:
    """Two uint8 frames, and their difference, which is the Delta-IDM's input."""
    figure = create_figure(8.4, 3.4)
    panels = figure.subplots(1, 3)
    difference = last_frame.astype(int) - first_frame  # from -255 to 255
    draw_image(panels[0], first_frame, "frame t")
    draw_image(panels[1], last_frame, f"frame t + {frame_offset}")
    draw_image(panels[2], 128 + difference // 2, "the later minus the earlier")
    figure.supxlabel("Gray is no change. A lighter channel rose, and a darker one fell.", size=10)
    save_figure(figure, path)


# ---- GIFs ----------------------------------------------------------------------------------------

PALETTE_FRAME_COUNT = 8  # a GIF's palette is computed from at most this many frames


def annotate_frame(
    image: np.ndarray,
    caption: str,
    trajectories: Iterable[np.ndarray] = (),
    markers: Iterable[np.ndarray] = (),
    font_size: int = 17,
) -> Image.Image:
    """An image with a caption, orange `trajectories` and blue `markers`.

    Each of those is a polyline (N, 2) in pixels. Points that are NaN are skipped.
    """
    frame = Image.fromarray(image)
    draw = ImageDraw.Draw(frame)

    def draw_polyline(points: np.ndarray, color: str, width: int) -> None:
        visible_points = points[np.isfinite(points).all(1)]
        draw.line(visible_points.ravel().tolist(), color, width, joint="curve")

    for trajectory in trajectories:
        draw_polyline(trajectory, PREDICTED_COLOR, width=2)
    for marker in markers:
        draw_polyline(marker, REFERENCE_COLOR, width=3)
    draw.text((8, 5), caption, TRUE_COLOR, font_size=font_size, stroke_width=2, stroke_fill="white")
    return frame


def save_gif(path: Path, frames: Sequence[Image.Image], fps: float, color_count: int = 96) -> None:
    """A looping GIF. All frames share one palette, so that colors do not flicker."""
    stride = len(frames) // PALETTE_FRAME_COUNT + 1
    palette_pixels = np.vstack([np.asarray(frame) for frame in frames[::stride]])
    palette = Image.fromarray(palette_pixels).quantize(color_count, Image.Quantize.FASTOCTREE)
    first, *others = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    with open_atomically(path) as file:
        first.save(file, "GIF", save_all=True, append_images=others, duration=1000 / fps, loop=0)
