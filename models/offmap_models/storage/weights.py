"""Between a PyTorch model and the content of `weights.safetensors`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torch.overrides import TorchFunctionMode

from offmap.errors import InputError
from offmap.spaces import Spaces, shape_text
from offmap_models.worlds import families
from offmap_models.worlds.interface import WorldModel

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
# Building also makes tensors that are not stored.
_SPARE_VALUES = 1 << 26


class _AllocationLimit(TorchFunctionMode):
    """Refuses a config whose tensors would far outgrow the stored ones, before they can fill the memory.

    A trial build on the meta device would do the same, but its first use takes over a second.
    """

    def __init__(self, stored: int) -> None:
        self._stored, self._left = stored, 2 * stored + _SPARE_VALUES

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES:
            self._left -= torch.empty(*(args or [kwargs["size"]]), device="meta").numel()
            if self._left < 0:
                raise InputError(f"its config needs far more than the {self._stored:,} values in its weights")
        return func(*args, **(kwargs or {}))


def encode_weights(world: WorldModel, half: bool) -> bytes:
    matrices = {name for name, parameter in world.named_parameters() if half and parameter.ndim > 1}
    tensors = {name: tensor.half() if name in matrices else tensor for name, tensor in world.state_dict().items()}
    return save({name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()})


def load_world(family: str, spaces: Spaces, config: dict[str, Any], h_size: int, weights: bytes) -> WorldModel:
    try:
        tensors = load(weights)
        with _AllocationLimit(sum(tensor.numel() for tensor in tensors.values())):
            world = families.build(family, spaces, config)
        _require_same_shapes(world.state_dict(), tensors)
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
