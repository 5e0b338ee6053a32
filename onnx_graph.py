"""Graph transformations that make an export faster in onnxruntime, without changing its result.

Needs:  the [onnx] extra; flow.py.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from onnxscript import ir, opset20, optimizer
from torch import Tensor

import flow

LOOP_ENTRY = "LoopEntry"  # the type of a placeholder node, which build_euler_loop() removes

# ---- Euler's method as one Loop node -------------------------------------------------------------
# Ten unrolled steps would take longer to trace, and longer to run, since no CPU cache holds them.


def trace_euler_step(velocity: flow.Velocity, noise: Tensor, step_count: int) -> Tensor:
    """A flow.Integrator for tracing: one Euler step, between a LOOP_ENTRY and a Loop node."""
    # ONNX gives a Loop's body the step index, the loop condition and the carried value.
    step, _, x = torch.onnx.ops.symbolic_multi_out(
        LOOP_ENTRY,
        [noise],
        dtypes=[torch.int64, torch.bool, noise.dtype],
        shapes=[(), (), noise.shape],
    )
    t = (step / step_count).expand(noise.shape[0])
    next_x = x + velocity(x, t) / step_count
    inputs = [torch.tensor(step_count), None, noise, next_x]  # next_x becomes the body's output
    return torch.onnx.ops.symbolic("Loop", inputs, dtype=noise.dtype, shape=noise.shape)


def build_euler_loop(graph: ir.Graph, entry: ir.Node) -> None:
    """Move the nodes that depend on `entry` into the Loop's body. All others run only once."""
    loop = next(node for node in graph if node.op_type == "Loop")
    body_nodes = []
    dependent_values = set(entry.outputs)
    for node in graph:
        if node is not loop and dependent_values.intersection(node.inputs):
            body_nodes.append(node)
            dependent_values.update(node.outputs)

    body_inputs = [ir.Value(name=old.name, shape=old.shape, type=old.type) for old in entry.outputs]
    ir.convenience.replace_all_uses_with(entry.outputs, body_inputs)
    condition = body_inputs[1]
    next_x = cast(ir.Value, loop.inputs[3])
    loop.resize_inputs(3)
    graph.remove([entry, *body_nodes])
    body = ir.Graph(body_inputs, [condition, next_x], nodes=body_nodes, name="euler_step")
    loop.attributes["body"] = ir.AttrGraph("body", body)


# ---- Operators, in the form that onnxruntime runs fastest ----------------------------------------
# A small graph's time is mostly overhead per node, so these minimize the node count.

op: Any = opset20  # its annotations describe eager calls on tensors, not tracing on ir.Values


def get_axis_length(value: ir.Value, axis: int) -> int:
    assert value.shape and value.shape.is_static(axis)
    return cast(int, value.shape[axis])


def translate_rms_norm(
    x: ir.Value, normalized_shape: Sequence[int], weight: ir.Value | None = None, eps: float = 0.0
) -> ir.Value:
    """The pattern of six nodes that onnxruntime fuses into one."""
    scale = op.Constant(value_floats=[1.0] * normalized_shape[0]) if weight is None else weight
    mean_square = op.ReduceMean(op.Pow(x, 2.0), [-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, eps))), scale)


def translate_roll(x: ir.Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> ir.Value:
    """RoPE's roll, as one product with a permutation matrix."""
    if list(dims) != [-1]:
        raise NotImplementedError(f"only a roll of the last axis is exported, got dims={dims}")
    permutation = np.roll(np.eye(get_axis_length(x, -1), dtype=np.float32), shifts, axis=1)
    return op.MatMul(x, op.Constant(value=ir.tensor(permutation)))


TRANSLATIONS: dict[Callable[..., object], Callable[..., object]] = {
    torch.ops.aten.rms_norm.default: translate_rms_norm,
    torch.ops.aten.roll.default: translate_roll,
}


def tile_pixel_statistics(graph: ir.Graph) -> None:
    """Repeat each RGB mean or scale (3,) along an image row, as (width, 3).

    onnxruntime vectorizes over a constant's own shape, so it would normalize one pixel at a time.
    """
    for constant in graph.initializers.values():
        if constant.const_value is None or constant.shape != (3,):
            continue
        node, *other_consumers = constant.consumers()
        result = node.outputs[0]
        is_image = len(result.shape or ()) >= 4  # (B, ..., height, width, 3)
        if is_image and node.op_type in ("Sub", "Div") and not other_consumers:
            row = np.tile(constant.const_value.numpy(), (get_axis_length(result, -2), 1))
            constant.const_value = ir.tensor(row)
            constant.shape = ir.Shape(row.shape)


def optimize_graph(model: ir.Model) -> None:
    """Finish a traced model, in place."""
    for entry in [node for node in model.graph if node.op_type == LOOP_ENTRY]:
        build_euler_loop(model.graph, entry)
    optimizer.fold_constants(model)
    optimizer.remove_unused_nodes(model)
    tile_pixel_statistics(model.graph)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
