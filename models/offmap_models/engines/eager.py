"""The reference engine: plain PyTorch, for tests and for models that cannot be exported."""

from collections.abc import Sequence

import torch

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.scores.graph import ScoringGraph


def torch_device(name: str) -> torch.device:
    """`auto` is CUDA where there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use the device {name!r}: {str(error).splitlines()[0]:.120}") from error
    return device


class EagerEngine:
    name = "eager"

    def __init__(self, graph: ScoringGraph, device: torch.device) -> None:
        self._graph = graph.to(device)
        self._device = device
        self.layout = graph.layout

    def run(self, outputs: Sequence[str], inputs: dict[str, Array]) -> list[Array]:
        with torch.inference_mode():
            results = self._graph(*(torch.tensor(inputs[name], device=self._device) for name in self._graph.inputs))
        return [results[self.layout.outputs.index(name)].cpu().numpy() for name in outputs]
