"""The EPISODES of a command line, and the flags that say how to read them."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from offmap.spaces import Spaces
    from offmap_models.logs.episode import Episode
    from offmap_models.storage.model_folder import Model

Command = Callable[..., None]

episodes_argument = click.argument(
    "paths", metavar="EPISODES...", nargs=-1, required=True, type=click.Path(path_type=Path)
)


@dataclass(frozen=True)
class Logs:
    """The EPISODES of a command line, and the flags that say how to read them."""

    paths: tuple[Path, ...]
    flags: dict[str, Any]

    def find(self, model: "Model | None" = None) -> "list[Episode]":
        """The episodes, with a warning if they look misaligned or lossy. `model` picks a table's columns by name."""
        from offmap_models.checks.log_checks import warn_about

        episodes = self.find_in(self.paths, model.spaces if model else None)
        warn_about(episodes, model)
        return episodes

    def find_in(self, paths: Iterable[Path], spaces: "Spaces | None" = None) -> "list[Episode]":
        """Other logs, read with the same flags."""
        from offmap_models.logs.formats import find_episodes
        from offmap_models.logs.layout import LogLayout

        return find_episodes(paths, LogLayout(**self.flags), spaces)


def _listed(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for text in texts for name in text.split(",") if name.strip())


def _columns_option(role: str, text: str) -> Callable[[Command], Command]:
    return click.option(f"--{role}-columns", multiple=True, callback=_listed, metavar="NAMES", help=text)


def reader_options(command: Command) -> Command:
    """Turns the command's `paths` and the readers' flags into one `logs: Logs`."""

    @_columns_option("observation", "A table's features, as in 'x,joint_*'.  [default: the model's, or all others]")
    @_columns_option("action", "A table's actions.  [default: the model's, or action, action_*]")
    @_columns_option("episode", "What tells a table's episodes apart.  [default: episode, episode_id, env_id, ...]")
    @click.option(
        "--action-timing",
        type=click.Choice(["next", "previous"]),
        help="Whether a row holds the action chosen next, or the previous one, which led to it.  "
        "[default: next in tables, previous in .npz]",
    )
    @functools.wraps(command)
    def with_logs(paths: tuple[Path, ...], **others: Any) -> None:
        names = ("observation_columns", "action_columns", "episode_columns", "action_timing")
        flags = {name: others.pop(name) for name in names}
        command(logs=Logs(paths, flags), **others)

    return with_logs


def episodes(command: Command) -> Command:
    """Adds EPISODES... and the readers' flags, and hands the command one `logs: Logs`."""
    return episodes_argument(reader_options(command))
