"""Progress bars, on standard error so that results can be piped."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, TextColumn, track

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 15


def tracked(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    console = Console(stderr=True)
    yield from track(items, description, total, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def fraction_bar(description: str) -> Iterator[Callable[[float, str], None]]:
    """Yields `show(fraction done, note)`. Without a terminal it prints an occasional line instead."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[note]}"))
    printed = -math.inf
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=1, note="")

        def show(fraction: float, note: str) -> None:
            nonlocal printed
            bar.update(task, completed=fraction, note=note)
            if not console.is_terminal and time.monotonic() - printed > _SECONDS_BETWEEN_LINES:
                console.print(f"{description} {fraction:.0%}: {note}")
                printed = time.monotonic()

        yield show
