"""The EPISODES of a command line, and the flags that say how to read them."""

import functools
import math
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from offmap.errors import InputError

if TYPE_CHECKING:
    from offmap.spaces import Spaces
    from offmap_models.logs.episode import Episode
    from offmap_models.storage.model_folder import Model

Command = Callable[..., None]


@dataclass(frozen=True)
class Logs:
    """The EPISODES of a command line, and the flags that say how to read them."""

    paths: tuple[Path, ...]
    flags: dict[str, Any]
    only: tuple[range, ...] = ()

    def as_read_for(self, model: "Model | None") -> "Logs":
        """With the flags that the model's own logs were read with, wherever none is given."""
        stored = next((each.columns for each in model.calibrations.values() if each.columns), {}) if model else {}
        return replace(self, flags=self.flags | {"stored": stored})

    def find(
        self, model: "Model | None" = None, on_damage: Callable[[InputError], None] | None = None
    ) -> "list[Episode]":
        """The episodes to score or describe, with a warning if they look misaligned or lossy.

        `model` picks a table's columns by name. Files that cannot be read go to `on_damage`, if it is given.
        """
        from offmap_models.checks.log_checks import warn_about

        reader = replace(self, flags=self.flags | {"on_damage": on_damage}).as_read_for(model)
        episodes = reader.find_in(self.paths, model.spaces if model else None)
        warn_about(episodes, model)
        return episodes

    def find_to_fit(self, model: "Model", paths: Iterable[Path] | None = None) -> "list[Episode]":
        """The episodes to calibrate or adapt `model` on. What `find` only warns of is refused."""
        from offmap_models.checks.log_checks import require_sound

        episodes = self.as_read_for(model).find_in(self.paths if paths is None else paths, model.spaces)
        require_sound(episodes, model.spaces, model)
        return episodes

    def find_in(self, paths: Iterable[Path], spaces: "Spaces | None" = None) -> "list[Episode]":
        """Other logs, read with the same flags."""
        from offmap_models.logs.formats import find_episodes
        from offmap_models.logs.options import ReadOptions

        episodes = find_episodes(paths := tuple(paths), ReadOptions(**self.flags), spaces)
        return self._chosen(episodes) if self.only and paths == self.paths else episodes

    def _chosen(self, episodes: "list[Episode]") -> "list[Episode]":
        """By the numbers that the log gives them, if each has its own. Otherwise they count from 0."""
        own = [int(match[1]) for episode in episodes if (match := re.search(r"\[(\d{1,18})\]$", episode.name))]
        numbers = own if len({*own}) == len(episodes) else list(range(len(episodes)))
        for wanted in (wanted for wanted in self.only if not any(number in wanted for number in numbers)):
            raise InputError(f"there is no episode {wanted.start}: they are numbered {min(numbers)} to {max(numbers)}")
        return [each for each, n in zip(episodes, numbers, strict=True) if any(n in wanted for wanted in self.only)]


def _limits(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[tuple[float, float], ...]:
    try:
        limits = tuple((float(low), float(high)) for low, high in (pair.split(":") for pair in _parts(text or "")))
    except ValueError:
        limits = ((math.nan, math.nan),)
    if not all(0 < high - low < math.inf for low, high in limits):
        raise click.BadParameter("write LOW:HIGH, or one such pair for each dimension, as in -2:2,0:1")
    return limits


def _ranges(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[range, ...]:
    matches = [re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part) for part in _parts(text or "")]
    ranges = tuple(range(int(match[1]), int(match[2] or match[1]) + 1) for match in matches if match)
    if len(ranges) < len(matches) or not all(ranges):
        raise click.BadParameter("write numbers and ranges, as in 0-9,12")
    return ranges


def _parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _listed(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for text in texts for name in _parts(text))


def _columns_option(role: str, text: str) -> Callable[[Command], Command]:
    return click.option(f"--{role}-columns", multiple=True, callback=_listed, metavar="NAMES", help=text)


def reader_options(command: Command) -> Command:
    """Turns the command's `paths` and the readers' flags into one `logs: Logs`."""

    @_columns_option("observation", "A table's features, as in 'x,joint_*'.  [default: the model's, or all others]")
    @_columns_option("action", "A table's actions, or none.  [default: the model's, or action, action_*]")
    @_columns_option("episode", "What tells a table's episodes apart.  [default: episode, episode_id, env_id, ...]")
    @_columns_option("ignore", "Columns to leave out, such as counters and labels.")
    @click.option("--clock-column", metavar="NAME", help="A table's clock, or none.  [default: step, time, ...]")
    @click.option("--clock-unit", type=click.Choice(["s", "ms", "us", "ns"]), help="The unit of a table's clock.")
    @click.option(
        "--action-timing",
        type=click.Choice(["next", "previous"]),
        help="Whether a row holds the action chosen next, or the previous one, which led to it. "
        "Minari, DreamerV3's chunks and bags state their own.  [default: next in tables, previous in .npz]",
    )
    @click.option(
        "--action-limits",
        callback=_limits,
        metavar="LOW:HIGH",
        help="The environment's action limits, for Dreamer's logs, which scale actions to -1..1.  "
        "[default: the model's]",
    )
    @click.option("--lossy-images", is_flag=True, help="Accept JPEG frames, because live frames are JPEG too.")
    @click.option(
        "--mapping",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        metavar="FILE.yaml",
        help="Names a bag's observation topics, action topic and rate.",
    )
    @click.option(
        "--failed",
        multiple=True,
        type=click.Path(exists=True, path_type=Path),
        metavar="PATH",
        help="Logs of failed attempts. They are read too, and nothing is fitted on them.",
    )
    @click.option("--only-episodes", callback=_ranges, metavar="NUMBERS", help="Read only these, as in 0-9,12.")
    @functools.wraps(command)
    def with_logs(paths: tuple[Path, ...], only_episodes: tuple[range, ...], **others: Any) -> None:
        from offmap_models.logs.episode import Unanswered
        from offmap_models.logs.options import ReadOptions

        flags = {each.name: others.pop(each.name) for each in fields(ReadOptions) if each.name in others}
        try:
            command(logs=Logs(paths + flags["failed"], flags, only_episodes), **others)
        except Unanswered as error:
            if click.get_current_context().info_name not in sys.argv or "|" in "".join(error.flags):
                raise
            raise InputError(f"{error}. So run: {shlex.join(['offmap', *sys.argv[1:], *error.flags])}") from error

    return with_logs


def episodes(command: Command) -> Command:
    """Adds EPISODES... and the readers' flags, and hands the command one `logs: Logs`."""
    paths = click.argument("paths", metavar="EPISODES...", nargs=-1, required=True, type=click.Path(path_type=Path))
    return paths(reader_options(command))
