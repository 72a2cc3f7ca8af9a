"""Which of a dataset's arrays are observations, and which make up the action."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from offmap.errors import InputError
from offmap.protocol.episode_file import is_observation
from offmap.spaces import Actions, Key, is_image
from offmap_models.logs.episode import Column, Episode, Rows, piece_rows
from offmap_models.logs.names import Names
from offmap_models.logs.options import ReadOptions

_MOST_VALUES = 4096
_ACTION_PART = re.compile(r"actions?[._/].+")
_CLOCK = re.compile(r"(.*[._/])?((time_?)?stamps?([._/].*)?|time(_[mun]?s(ec)?)?)")
_COUNTER = re.compile(r"(.*[._/])?(index|idx|id|seq|seed|(time_?)?steps?|frame|episode)")
_LABEL = re.compile(
    r"(next|annotations?|labels?|complementary_info|language|(sub)?task)([._/].*)?"
    r"|(.*[._/])?(rewards?|returns?|discount|dones?|success|fail(ed|ure)?|fault|anomaly|labels?|outcome|progress"
    r"|terminated|truncated|is_(first|last|terminal|intervention|valid)|intervention)"
)


class Roles:
    """`left_out` says why, for each of the other arrays. `options` include the flags that a model has stored."""

    def __init__(self, columns: Mapping[str, Column], marked: Collection[str], options: ReadOptions) -> None:
        """Flags come first, then convention. If the dataset has `marked` arrays as observations, no others are."""
        self.columns, names = columns, Names(columns)
        self.options = options = options.completed("datasets", names.has)
        actions = [] if options.no_action else names.chosen(options.action_columns) or _conventional_actions(columns)
        if not actions and not options.no_action:
            raise InputError(f"it has no action ({names}): use --action-columns, or --action-columns none")
        self.action_parts, others = actions, [name for name in columns if name not in actions]
        reasons = {name: why for name in others if (why := _why_left_out(name, columns[name], marked))}
        if flagged := names.chosen(options.observation_columns):
            reasons = {key: reasons.get(key, "not in --observation-columns") for key in others if key not in flagged}
        elif options.spaces:
            reasons = {name: why for name, why in reasons.items() if name not in options.spaces.observations}
        self.left_out = reasons | dict.fromkeys(names.any_of(options.ignore_columns), "in --ignore-columns")
        self.observations = [name for name in others if name not in self.left_out and is_observation(name)]
        if not self.observations:
            raise InputError(f"it has no observation ({names}): use --observation-columns")

    def completed(self, episode: Episode) -> Episode:
        """With its observations and its action, which is the one chosen next unless a flag says otherwise."""
        observed = {name: self.columns[name] for name in self.observations}
        parts = [self.columns[part] for part in self.action_parts]
        width = sum(math.prod(part.shape) for part in parts)
        action = Column((width,), np.result_type(bool, *(part.dtype for part in parts)))
        vectors = {
            name: Key("vector", (math.prod(column.shape),), names=episode.feature_names.get(name))
            for name, column in observed.items()
            if not is_image(*column)
        }
        episode = replace(
            episode,
            columns=observed | {"action": action} | episode.columns,
            actions=declared_actions(action),
            declared=vectors | episode.declared,
            left_out=episode.left_out | self.left_out,
            timing_stated=True,
            layout=self.options.layout("datasets"),
        )
        return episode if self.options.action_timing == "previous" else episode.delayed()

    def sources(self, names: Sequence[str]) -> list[str]:
        """The arrays behind these columns of an episode."""
        parts = (self.action_parts if name == "action" else [name] for name in names)
        return list(dict.fromkeys(source for sources in parts for source in sources))

    def joined(self, arrays: Rows, names: Sequence[str]) -> Rows:
        """These columns of an episode, from the same rows of their `sources`."""
        rows = {name: arrays[name] for name in names if name != "action"}
        if "action" in names:
            rows["action"] = np.hstack([arrays[part].reshape(len(arrays[part]), -1) for part in self.action_parts])
        return rows


def rows_at_once(columns: Iterable[Column]) -> int:
    return piece_rows(sum(math.prod(shape) * dtype.itemsize for shape, dtype in columns))


def declared_actions(column: Column) -> Actions | None:
    """A robot's commands are continuous even if they are whole numbers, such as servo ticks. One integer may not be."""
    width = math.prod(column.shape)
    if not width or (width == 1 and column.dtype.kind != "f"):
        return None
    return Actions("continuous", (-1.0,) * width, (1.0,) * width, bounded=False)


def is_large(column: Column) -> bool:
    """Whether a row is too large for an episode of them to be held in memory."""
    return math.prod(column.shape) > _MOST_VALUES


def _conventional_actions(columns: Mapping[str, Column]) -> list[str]:
    if whole := [name for name in ("action", "actions") if name in columns]:
        # Mobile ALOHA drives its wheels with a second array.
        return whole[:1] + [name for name in columns if name == "base_action"]
    return [name for name in columns if _ACTION_PART.fullmatch(name) and not _why_not_measured(name, columns[name])]


def _why_not_measured(name: str, column: Column) -> str | None:
    """A robot hand's `index` is a finger, so a counter within a group must also be one whole number."""
    counts = math.prod(column.shape) == 1 and ("." not in name or column.dtype.kind != "f")
    if is_image(*column) and not name.startswith("next"):
        return None
    if _CLOCK.fullmatch(name.lower()) or (counts and _COUNTER.fullmatch(name.lower())):
        return "a clock or counter"
    return "a label" if _LABEL.fullmatch(name.lower()) else None


def _why_left_out(name: str, column: Column, marked: Collection[str]) -> str | None:
    if why := _why_not_measured(name, column):
        return why
    if name == "actions" or _ACTION_PART.fullmatch(name):
        return "another form of the action"
    if (marked and name not in marked) or not is_observation(name):
        return "not stored as an observation"
    is_depth = is_image(*column) and (len(column.shape) == 2 or min(column.shape) == 1)
    if column.dtype != np.uint8 and (is_large(column) or is_image(*column)) and not is_depth:
        return "too large for a vector, and no picture"
    return None
