"""Finding a run's files, and opening its checkpoint without running anything in it."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from offmap.errors import InputError

_PATTERNS = ("agent.pkl", "latest.pt", "*.ckpt")
_DEEPEST = 5

# sheeprl keeps its replay buffer in the checkpoint. These names are read as placeholders, and never imported.
_BUFFER_GLOBALS = re.compile(
    r"sheeprl\.(data\.buffers|utils\.memmap)\.[A-Z]\w+"
    r"|numpy\.(ndarray|dtype|memmap|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|numpy\.random\.(_pickle\.__\w+_ctor|_\w+\.[A-Z]\w+|bit_generator\.(__pyx_unpickle_)?SeedSequence)"
    r"|pathlib(\._local)?\.\w+Path"
)


def find_checkpoint(run: Path) -> Path:
    """The file itself, or the newest checkpoint of the one run under a folder."""
    if run.is_file():
        return run
    if not run.is_dir():
        raise InputError(f"{run} does not exist")
    for depth in range(_DEEPEST + 1):
        matches = (path for pattern in _PATTERNS for path in run.glob("*/" * depth + pattern))
        if found := sorted(path for path in matches if not path.name.startswith(".")):
            return _newest(run, found)
    raise InputError(f"{run} holds no checkpoint ({', '.join(_PATTERNS)}): name the file itself")


def _newest(run: Path, found: list[Path]) -> Path:
    if len(found) == 1:
        return found[0]
    steps = {path: int(match[1]) for path in found if (match := re.fullmatch(r"ckpt_(\d+)_\d+\.ckpt", path.name))}
    if steps and len({path.parent for path in found}) == 1:
        return max(steps, key=steps.__getitem__)
    pointer = found[0].parent.parent / "latest"
    if pointer.is_file() and len({path.parent.parent for path in found}) == 1:
        for path in found:
            if path.parent.name.encode() == pointer.read_bytes().strip():
                return path
    raise InputError(f"{run} holds several checkpoints, such as {found[0]} and {found[-1]}: name one")


def find_beside(checkpoint: Path, name: str, levels_up: int) -> Path | None:
    folders = checkpoint.absolute().parents[:levels_up]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def read_checkpoint(path: Path) -> dict[Any, Any]:
    try:
        content = _read_torch(path) if zipfile.is_zipfile(path) else _read_arrays(path)
    except (InputError, OSError):
        raise
    except Exception as error:
        # A damaged pickle can raise nearly anything, and torch's message advises loading it unsafely.
        raise InputError(f"{path} is truncated, damaged or not a checkpoint ({type(error).__name__})") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a checkpoint of a supported framework")
    return content


def _refusal(path: Path, name: str) -> InputError:
    return InputError(f"{path} is refused: loading it would run {name[:100]!r}, and offmap runs no code from a file")


class _Placeholder:
    """Replaces a pickled object. It only records the constructor's arguments and the state."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _read_torch(path: Path) -> object:
    placeholders: list[Any] = []
    for name in sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)):
        if name == "sheeprl.utils.fs.BufferFiles":
            placeholders.append((list, name))
        elif _BUFFER_GLOBALS.fullmatch(name):
            placeholders.append((_Placeholder, name))
        else:
            raise _refusal(path, name)
    with torch.serialization.safe_globals(placeholders), warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True)


def _read_arrays(path: Path) -> object:
    """A plain pickle of NumPy arrays, as JAX runs write. Not even NumPy's own constructors are called by it."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.partition(".")[0] == "numpy" and _BUFFER_GLOBALS.fullmatch(f"{module}.{name}"):
                return _Placeholder
            raise _refusal(path, f"{module}.{name}")

    with path.open("rb") as file:
        content = Unpickler(file).load()
    if isinstance(content, dict) and isinstance(content.get("params"), dict):
        return {"params": {name: _tensor(array) for name, array in content["params"].items()}}
    return content


def _tensor(array: _Placeholder) -> torch.Tensor:
    if array.state is None:
        data, dtype, shape, order = array.arguments
    else:
        _, shape, dtype, fortran, data = array.state
        order = "F" if fortran else "C"
    code = np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1])
    return torch.from_numpy(np.frombuffer(data, code).reshape(shape, order=order).astype(np.float32))
