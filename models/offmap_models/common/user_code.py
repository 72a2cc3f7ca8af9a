"""Finding the user's own code by a `module:name` given on the command line."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offmap.errors import InputError


def resolve(reference: str) -> Callable[..., Any]:
    # A console script, unlike `python -m`, does not look in the working directory.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found: object = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load {reference}: {error}") from error
    if not callable(found):
        raise InputError(f"{reference} is not callable")
    return found
