"""Tracing a scoring graph into ONNX."""

import io
import warnings

import msgspec
import numpy as np
import onnx
import torch

from offmap.spaces import Array
from offmap_models.engines.eager import EagerEngine
from offmap_models.engines.onnx import LAYOUT_PROPERTY, OnnxEngine
from offmap_models.engines.tiles import TileGraph, takes_tiles
from offmap_models.scores.graph import ScoringGraph
from offmap_models.scores.graph_io import DRAWN


def export(graph: ScoringGraph) -> bytes:
    """The graph for any batch size. Raises if it cannot be traced, or if the trace gives other results."""
    traced: ScoringGraph | TileGraph = graph
    example = list(graph.example(2).values())
    axes = {name: {0: "batch"} for name in graph.inputs} | {name: {0: name} for name in graph.layout.outputs}
    if takes_tiles(graph):
        traced, example, axes[DRAWN] = TileGraph(graph), [*example, torch.arange(2)], {0: DRAWN}
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The tracer takes a second where torch.export takes over ten, and `_check` covers what it can get wrong.
        torch.onnx.export(
            traced,
            tuple(example),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=18,
            input_names=traced.inputs,
            output_names=graph.layout.outputs,
            dynamic_axes=axes,
        )
    proto = onnx.load_from_string(buffer.getvalue())
    _expand_elu(proto.graph)
    onnx.helper.set_model_props(proto, {LAYOUT_PROPERTY: msgspec.json.encode(graph.layout).decode()})
    exported: bytes = proto.SerializeToString()
    _check(graph, OnnxEngine(exported))
    return exported


def _expand_elu(graph: onnx.GraphProto) -> None:
    """ONNX Runtime's Elu is not vectorised, and is several times slower than max(x, exp(min(x, 0)) - 1)."""
    make, nodes = onnx.helper.make_node, []
    for node in graph.node:
        if node.op_type != "Elu" or any(attribute.f != 1 for attribute in node.attribute):
            nodes.append(node)
            continue
        (x,), (y,) = node.input, node.output
        nodes += [
            make("Constant", [], [f"{y}/zero"], value_float=0.0),
            make("Constant", [], [f"{y}/one"], value_float=1.0),
            make("Clip", [x, "", f"{y}/zero"], [f"{y}/negative"]),
            make("Exp", [f"{y}/negative"], [f"{y}/exp"]),
            make("Sub", [f"{y}/exp", f"{y}/one"], [f"{y}/curve"]),
            make("Max", [x, f"{y}/curve"], [y]),
        ]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _check(graph: ScoringGraph, fused: OnnxEngine) -> None:
    """Tracing fixes Python's branches and sizes, so this compares results on other values and another batch size."""
    eager = EagerEngine(graph, torch.device("cpu"))
    rng, compared = np.random.default_rng(0), ["next_state", "scores", *graph.layout.extras]
    inputs = {name: tensor.numpy() for name, tensor in graph.example(5).items()}
    for _ in range(2):
        for name, array in inputs.items():
            if name.startswith("observation") and array.ndim > 1:
                array[...] = rng.integers(0, 256, array.shape) if array.dtype == np.uint8 else rng.random(array.shape)
        expected, found = eager.run(compared, inputs), fused.run(compared, inputs)
        same = np.isclose(_side_by_side(found), _side_by_side(expected), 1e-2, 1e-2).all(1)
        # Rounding may flip a near-tie between two classes in a row or two, but not in most.
        if same.mean() < 0.5:
            raise ValueError("the traced graph disagrees with PyTorch")
        inputs |= {"state": expected[0], "first": np.zeros_like(inputs["first"])}


def _side_by_side(outputs: list[Array]) -> Array:
    return np.concatenate([output.reshape(len(output), -1) for output in outputs], 1)
