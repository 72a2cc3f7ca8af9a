"""Between a PyTorch model and the content of `weights.safetensors`."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from offmap.errors import InputError
from offmap.spaces import Spaces, shape_text
from offmap_models.worlds import families
from offmap_models.worlds.interface import WorldModel


def encode_weights(world: WorldModel, half: bool) -> bytes:
    matrices = {name for name, parameter in world.named_parameters() if half and parameter.ndim > 1}
    tensors = {name: tensor.half() if name in matrices else tensor for name, tensor in world.state_dict().items()}
    return save({name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()})


def load_world(family: str, spaces: Spaces, config: dict[str, Any], h_size: int, weights: bytes) -> WorldModel:
    try:
        tensors = load(weights)
        # The meta device allocates nothing, so a config with a huge size is refused before it can fill the memory.
        with torch.device("meta"):
            _require_same_shapes(families.build(family, spaces, config).state_dict(), tensors)
        world = families.build(family, spaces, config)
        world.load_state_dict(tensors)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, ('config', *first['loc'])))!r:.100}: {first['msg']:.200}") from error
    except (ValueError, RuntimeError, TypeError, ArithmeticError, LookupError, SafetensorError) as error:
        raise InputError(f"{' '.join(str(error).split()):.300}") from error
    if world.h_size != h_size:
        raise InputError(f"its h_size is {h_size}, but its config gives {world.h_size}")
    return world.eval()


def _require_same_shapes(needed: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    for name, tensor in needed.items():
        if name not in stored or stored[name].shape != tensor.shape:
            found = shape_text(stored[name].shape) if name in stored else "missing"
            raise InputError(f"its config needs {name} to be {shape_text(tensor.shape)}, but the stored one is {found}")
