"""Choosing the engine that runs a model."""

import logging

from offmap.errors import InputError
from offmap_models.common.threads import THREADS
from offmap_models.engines.cache import CachedGraph
from offmap_models.engines.known_frames import KnownFramesEngine
from offmap_models.engines.no_network import NoNetworkEngine
from offmap_models.scores.graph_io import Engine
from offmap_models.storage.model_folder import Model

logger = logging.getLogger(__name__)


def open_engine(
    model: Model, h_size: int, device: str = "cpu", *, fused: bool = True, threads: int | None = None
) -> Engine:
    """ONNX Runtime or compiled code on a CPU, CUDA graphs on a GPU, and plain PyTorch where none of them works."""
    if not model.has_network:
        return NoNetworkEngine(model.spaces.actions)
    if model.family == "dynamics" and fused and device == "cpu":
        return _compiled(model)

    from offmap_models.engines.onnx import OnnxEngine

    # A plug-in is traced at every start, because changes to its code or its imports cannot be detected.
    cached = CachedGraph(model.digest, h_size) if model.plugin is None else None
    if fused and device == "cpu" and cached and (exported := cached.read()):
        try:
            return OnnxEngine(exported, threads)
        except Exception:
            logger.warning("ONNX Runtime cannot load the cached graph of %s, so it is made again", model.name)

    from offmap_models.engines.cuda import CudaEngine
    from offmap_models.engines.eager import EagerEngine, torch_device
    from offmap_models.engines.export import export
    from offmap_models.scores.graph import ScoringGraph

    place, world = torch_device(device), model.load()
    try:
        graph = ScoringGraph(world, h_size)
    except (RuntimeError, LookupError) as error:
        raise InputError(f"model {model.name} fails on its first step: {_first_line(error)}") from error
    if not fused or place.type not in ("cpu", "cuda"):
        return EagerEngine(graph, place)
    try:
        if place.type == "cuda":
            return CudaEngine(graph, place)
        exported = export(graph)
    except Exception as error:
        logger.warning("model %s cannot be fused (%s), so plain PyTorch scores it", model.name, _first_line(error))
        return EagerEngine(graph, place)
    if cached:
        cached.write(exported)
    return OnnxEngine(exported, threads)


def open_engine_for_logs(model: Model, h_size: int, device: str = "cpu") -> Engine:
    """For calibration and the drill, which have large batches and share the machine with no control loop."""
    if model.family != "pretrained_features":
        return open_engine(model, h_size, device)
    from offmap_models.engines.onnx import many_threads

    return KnownFramesEngine(
        open_engine(model, h_size, device, threads=max(1, many_threads() // THREADS)), model.spaces
    )


def _compiled(model: Model) -> Engine:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    from offmap_models.engines.dynamics import DynamicsEngine
    from offmap_models.worlds.dynamics.config import DynamicsConfig

    weights = model.weights()
    try:
        return DynamicsEngine(model.spaces, DynamicsConfig(**model.description.config), load(weights))
    except (ValueError, LookupError, SafetensorError) as error:
        raise InputError(f"model {model.name} cannot be loaded: {' '.join(str(error).split()):.300}") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:160]
