"""Choosing an engine for a model, and keeping exported graphs between runs."""

import hashlib
import logging
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from offmap.files import write_atomically
from offmap_models.engines.onnx import OnnxEngine
from offmap_models.scores.graph_io import Engine
from offmap_models.storage.model_folder import Model

logger = logging.getLogger(__name__)
_GRAPHS_KEPT = 32


def open_engine(
    model: Model, h_size: int, device: str = "cpu", *, fused: bool = True, threads: int | None = None
) -> Engine:
    """ONNX Runtime on a CPU, CUDA graphs on a GPU, and plain PyTorch where neither can be had."""
    cached = _cache_folder() / f"{model.digest[:24]}-{h_size}-{_code_digest()}.onnx"
    if fused and device == "cpu" and cached.exists():
        try:
            return OnnxEngine(cached.read_bytes(), threads)
        except Exception:
            logger.warning("the cached graph %s is damaged, and is made again", cached)

    from offmap_models.engines.cuda import CudaEngine
    from offmap_models.engines.eager import EagerEngine, torch_device
    from offmap_models.engines.export import export
    from offmap_models.scores.graph import ScoringGraph

    place = torch_device(device)
    graph = ScoringGraph(model.load(), h_size)
    if not fused or place.type not in ("cpu", "cuda"):
        return EagerEngine(graph, place)
    try:
        if place.type == "cuda":
            return CudaEngine(graph, place)
        exported = export(graph)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        logger.warning("model %s cannot be fused (%.160s), so plain PyTorch scores it", model.name, cause)
        return EagerEngine(graph, place)
    # Nothing tells when a plug-in's code, or what it imports, has changed: it is traced at every start.
    if model.plugin is None:
        _keep(cached, exported)
    return OnnxEngine(exported, threads)


def _cache_folder() -> Path:
    return Path(os.environ.get("OFFMAP_CACHE") or user_cache_path("offmap")) / "graphs"


@cache
def _code_digest() -> str:
    """A graph is stale once the code that it was traced from has changed."""
    package = Path(__file__).parent.parent
    sources = sorted(
        path for folder in ("networks", "worlds", "scores", "engines") for path in (package / folder).rglob("*.py")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _keep(path: Path, exported: bytes) -> None:
    # A read-only home costs only the next start's export.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, exported)
        for old in sorted(path.parent.glob("*.onnx"), key=os.path.getmtime)[:-_GRAPHS_KEPT]:
            old.unlink()
