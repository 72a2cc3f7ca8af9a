"""Compiling a step's arithmetic with Numba. For a few dozen features, NumPy's calls cost far more than their work.

Every argument of a compiled function has one of the types below, or is an int, a float or a bool. The function is
compiled for those alone, so that no later call, such as the first with a larger batch, waits for the compiler.
"""

import hashlib
import inspect
import logging
import threading
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeAlias, get_args

import numpy as np

from offmap.files import write_atomically
from offmap.spaces import Array

logger = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")
_COMPILING = threading.Lock()
# Sums may be reordered, so that they use vector instructions. NaN and infinity behave as in NumPy.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}

# Contiguous, and may be written.
Floats1: TypeAlias = Annotated[Array, "float32", 1, "C"]
Floats2: TypeAlias = Annotated[Array, "float32", 2, "C"]
Floats3: TypeAlias = Annotated[Array, "float32", 3, "C"]
Floats4: TypeAlias = Annotated[Array, "float32", 4, "C"]
Ints1: TypeAlias = Annotated[Array, "int64", 1, "C"]
Ints3: TypeAlias = Annotated[Array, "int64", 3, "C"]
Flags1: TypeAlias = Annotated[Array, "bool_", 1, "C"]
Flags3: TypeAlias = Annotated[Array, "bool_", 3, "C"]
# Only read. They may be fields of packed records, which are neither contiguous nor aligned.
Rows: TypeAlias = Annotated[Array, "int64", 1, "A"]
Seconds: TypeAlias = Annotated[Array, "float64", 1, "A"]
View2: TypeAlias = Annotated[Array, "float32", 2, "A"]
View3: TypeAlias = Annotated[Array, "float32", 3, "A"]


def floats(values: Any) -> Array:
    """A copy that is of a `Floats` type."""
    return np.array(values, np.float32, order="C")


def compiled(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Numba takes a second to load, so that is left until the first call. A model of pictures never makes one.

    Numba's cache watches only the function's own file, so keep the constants that it reads in that file.
    """

    @cache
    def machine_code() -> Any:
        import numba

        signature = tuple(_numba_type(each.annotation) for each in inspect.signature(function).parameters.values())
        try:
            with _COMPILING:
                return _through_cache(function, signature)
        except Exception as error:
            # A cache that cannot be read or written only costs a compilation.
            logger.debug("%s is compiled without its cache: %r", function.__name__, error)
            return numba.njit(signature, **_OPTIONS)(function)

    @wraps(function)
    def call(*arguments: Any) -> None:
        machine_code()(*arguments)

    return call  # type: ignore[return-value]


def _through_cache(function: Callable[..., None], signature: tuple[Any, ...]) -> Any:
    """Numba runs cached machine code unchecked, so its files are deleted unless they match a checksum of ours."""
    import numba

    dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
    folder, module = Path(dispatcher.stats.cache_path), Path(inspect.getfile(function)).stem
    pattern, checksum = f"{module}*.{function.__name__}-*.nb[ic]", folder / f"{module}.{function.__name__}.sha256"
    if not (checksum.exists() and checksum.read_bytes() == _checksum(folder, pattern)):
        for path in folder.glob(pattern):
            path.unlink(missing_ok=True)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    if dispatcher.stats.cache_misses:
        write_atomically(checksum, _checksum(folder, pattern))
    return dispatcher


def _checksum(folder: Path, pattern: str) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob(pattern)))).digest()


def _numba_type(annotation: Any) -> Any:
    import numba

    if annotation in (int, float, bool):
        return {int: numba.int64, float: numba.float64, bool: numba.boolean}[annotation]
    _, dtype, axes, layout = get_args(annotation)
    return numba.types.Array(getattr(numba, dtype), axes, layout, readonly=layout == "A", aligned=layout == "C")
