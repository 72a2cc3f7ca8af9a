"""The fused engine on a GPU: one CUDA graph for each of a few batch sizes, fed through pinned buffers."""

import threading
from collections.abc import Sequence

import torch

from offmap.spaces import Array
from offmap_models.scores.graph import ScoringGraph
from offmap_models.scores.graph_io import in_parts

# A batch is padded to the next size up. One beyond the largest is scored in parts.
_BUCKETS = (1, 4, 16, 64, 256)


class _Captured:
    def __init__(self, graph: ScoringGraph, batch: int) -> None:
        self._inputs = graph.example(batch)
        self._pinned_inputs = {name: tensor.cpu().pin_memory() for name, tensor in self._inputs.items()}
        # Libraries choose their kernels and allocate on first use, which a capture does not allow.
        for _ in range(2):
            graph(*self._inputs.values())
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            outputs = [output.contiguous() for output in graph(*self._inputs.values())]
        self._outputs = dict(zip(graph.layout.outputs, outputs, strict=True))
        self._pinned_outputs = {name: tensor.cpu().pin_memory() for name, tensor in self._outputs.items()}

    def run(self, outputs: Sequence[str], inputs: dict[str, Array]) -> list[Array]:
        count = len(inputs["first"])
        for name, pinned in self._pinned_inputs.items():
            pinned.numpy()[:count] = inputs[name]
            self._inputs[name].copy_(pinned, non_blocking=True)
        self._graph.replay()
        for name in outputs:
            self._pinned_outputs[name].copy_(self._outputs[name], non_blocking=True)
        torch.cuda.current_stream().synchronize()
        return [self._pinned_outputs[name].numpy()[:count].copy() for name in outputs]


class CudaEngine:
    name = "cuda-graph"

    def __init__(self, graph: ScoringGraph, device: torch.device) -> None:
        self.layout = graph.layout
        self._graph = graph.to(device)
        self._stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        self._lock = threading.Lock()
        # TF32 convolutions would move scores further from a CPU's than a calibration allows for.
        full_precision = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
        with torch.cuda.device(device), torch.cuda.stream(self._stream), torch.no_grad(), full_precision:
            self._buckets = {size: _Captured(self._graph, size) for size in _BUCKETS}

    def run(self, outputs: Sequence[str], inputs: dict[str, Array]) -> list[Array]:
        return in_parts(self._run, outputs, inputs, _BUCKETS[-1])

    def _run(self, outputs: Sequence[str], inputs: dict[str, Array]) -> list[Array]:
        size = next(size for size in _BUCKETS if size >= len(inputs["first"]))
        with self._lock, torch.cuda.stream(self._stream):
            return self._buckets[size].run(outputs, inputs)
