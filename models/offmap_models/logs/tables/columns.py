"""Which of a table's columns play which part. Flags come first, then the model's names, then convention."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from offmap.errors import InputError
from offmap.protocol.episode_file import is_observation
from offmap.spaces import Key, Spaces
from offmap_models.logs.options import ReadOptions
from offmap_models.logs.tables.files import Batch, is_blank
from offmap_models.logs.tables.numbers import is_list, looks_numeric

_ID = r"(_?(id|idx|index|number|num|no))?"
_ACTION = re.compile(r"(actions?|act)((?!.*(prob|mask|name))[_.\[\d].*)?")
_WHOLE_ACTION = re.compile(r"actions?|act")
_EPISODE = re.compile(rf"(episode|ep|eps|trajectory|traj|rollout){_ID}")
_STREAM = re.compile(rf"(env|worker|agent|robot|run){_ID}")
_STEP = re.compile(rf"(step|time_?step|frame){_ID}")
_TIME = re.compile(r"t|(sim_|wall_)?time(_?stamp)?(_?[(\[]?[mun]?s(ec)?[)\]]?)?")
_FIRST = re.compile(r"(is_)?first|episode_starts?")
_LAST = re.compile(r"(next\.|is_)?(dones?|terminated|truncated|terminals?|terminations|truncations|timeouts?|last)")
_H = re.compile(r"h([_.\[]?\d+\]?)?")
_OTHER = re.compile(
    r"(next|infos?|log|actions?|episode)[_./].*|rewards?|return|discount|log_?probs?|seed|date(_?time)?|success"
    r"|index|id|task_index|global_step|unnamed:.*|__index_level_\d+__"
)
_ROLES = (_ACTION, _EPISODE, _STREAM, _STEP, _TIME, _FIRST, _LAST, _OTHER)
_INDEXED = re.compile(r"(.*?)[_.\[]?(\d+)\]?")
_FEWEST_H_COLUMNS = 8


def plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


@dataclass(frozen=True)
class Markers:
    """The columns that say where episodes begin. The `clock` is a step count or a time."""

    ids: list[str]
    first: list[str]
    last: list[str]
    clock: str | None
    clock_counts_steps: bool


@dataclass(frozen=True)
class Roles:
    """`arrays` lists the columns behind each observation key, the action and perhaps h."""

    arrays: dict[str, list[str]]
    feature_names: dict[str, tuple[str, ...]]
    action_names: tuple[str, ...] | None
    markers: Markers
    text_columns: list[str]


@dataclass(frozen=True)
class Expected:
    """The keys and actions that a model, or the table before this one, has."""

    keys: dict[str, tuple[str, ...] | None]
    action_names: tuple[str, ...] | None

    @classmethod
    def by(cls, spaces: Spaces | None) -> "Expected":
        keys: dict[str, Key] = spaces.observations if spaces else {}
        return cls({name: key.names for name, key in keys.items()}, spaces.actions.names if spaces else None)


def action_columns(names: Sequence[str], options: ReadOptions, expected: Expected) -> list[str]:
    if options.action_columns:
        return _in_order(
            [name for each in options.action_columns for name in _named(names, each)], expected.action_names
        )
    if found := _all_of(names, expected.action_names):
        return found
    return _matching(names, _WHOLE_ACTION)[:1] or _numbered(_matching(names, _ACTION))


def choose_roles(sample: Batch, options: ReadOptions, expected: Expected) -> Roles:
    names = list(sample.cells)
    if twice := [name for index, name in enumerate(names) if plain(name) in map(plain, names[:index])]:
        raise InputError(f'two columns are named "{twice[0]}", but for case or spacing')
    _flagged(names, options.action_columns)
    if not (actions := action_columns(names, options, expected)):
        raise InputError(f"it has no action column ({_listing(names)}): use --action-columns")
    lists = {name for name in names if any(map(is_list, sample.cells[name]))}
    ids, h = _flagged(names, options.episode_columns), _numbered(_matching(names, _H))
    h = h if len(h) >= _FEWEST_H_COLUMNS else [name for name in h if plain(name) == "h" and name in lists]
    free = [name for name in names if name not in {*actions, *ids, *h} and not _has_role(name)]
    numeric = [name for name in free if looks_numeric(sample.cells[name])]
    if flagged := _flagged(names, options.observation_columns):
        keys = _keys_among([name for name in flagged if name not in actions], lists, expected, strict=False)
    else:
        keys = _keys_by_name(names, expected) or _keys_among(numeric, lists, expected, strict=True)
    if not keys:
        raise InputError(f"it has no observation column ({_listing(names)}): use --observation-columns")
    used = {name for columns in (*keys.values(), actions) for name in columns}
    text = [name for name in free if name not in numeric and not all(map(is_blank, sample.cells[name]))]
    return Roles(
        arrays=keys | {"action": actions} | ({"h": h} if h and not used & {*h} else {}),
        feature_names={key: tuple(columns) for key, columns in keys.items() if not lists & {*columns}},
        action_names=None if lists & {*actions} else tuple(actions),
        markers=_markers([name for name in names if name not in used and name not in lists], ids),
        text_columns=[] if flagged or expected.keys else text,
    )


def _has_role(name: str) -> bool:
    return any(role.fullmatch(plain(name)) for role in _ROLES)


def _markers(names: list[str], flagged: list[str]) -> Markers:
    ids = flagged or [*_matching(names, _STREAM), *_matching(names, _EPISODE)]
    ids = [name for name in ids if not _matching([name], _FIRST) + _matching([name], _LAST)]
    first, steps = _matching(names, _FIRST), _matching(names, _STEP)
    # Logs disagree on which of an episode's last rows are done, so that is believed only if nothing else is said.
    told = first or len(_matching(ids, _STREAM)) < len(ids)
    clock = next(iter(steps + _matching(names, _TIME)), None)
    return Markers(ids, first, [] if told else _matching(names, _LAST), clock, bool(steps))


def _keys_by_name(names: list[str], expected: Expected) -> dict[str, list[str]]:
    """The expected keys, if the table has them all: as features, as one list, or as `key_0`, `key_1`, ..."""
    keys = {}
    for key, features in expected.keys.items():
        spread = _numbered(_matching(names, re.compile(re.escape(plain(key)) + r"[_.\[]?\d+\]?")))
        whole = _all_of(names, (key,))
        keys[key] = _all_of(names, features) or ([] if features else spread or whole)
    return keys if all(keys.values()) else {}


def _keys_among(columns: list[str], lists: set[str], expected: Expected, strict: bool) -> dict[str, list[str]]:
    """Each list is a key, and the other columns are one together. If `strict`, named features must be there."""
    keys = {name if is_observation(name) else f"observation.{name}": [name] for name in columns if name in lists}
    if scalars := _numbered([name for name in columns if name not in lists]):
        features = next(filter(None, expected.keys.values()), None)
        if strict and features and (missing := [name for name in features if not _all_of(scalars, (name,))]):
            raise InputError(
                f'it has no column "{missing[0]}" ({_listing(columns)}): if it was renamed, use --observation-columns'
            )
        keys["features" if "state" in keys else "state"] = _in_order(scalars, features)
    return keys


def _matching(names: Iterable[str], role: re.Pattern[str]) -> list[str]:
    return [name for name in names if role.fullmatch(plain(name))]


def _named(names: Sequence[str], pattern: str) -> list[str]:
    return _all_of(names, (pattern,)) or _numbered([name for name in names if fnmatchcase(plain(name), plain(pattern))])


def _flagged(names: list[str], patterns: Sequence[str]) -> list[str]:
    if missing := [pattern for pattern in patterns if not _named(names, pattern)]:
        raise InputError(f'it has no column "{missing[0]}" ({_listing(names)})')
    return list(dict.fromkeys(name for pattern in patterns for name in _named(names, pattern)))


def _all_of(names: Sequence[str], wanted: Sequence[str] | None) -> list[str]:
    """The table's spelling of the wanted names, or nothing if one is missing."""
    spelled = {plain(name): name for name in names}
    found = [spelled[plain(name)] for name in wanted or () if plain(name) in spelled]
    return found if len(found) == len(wanted or ()) else []


def _in_order(columns: list[str], wanted: Sequence[str] | None) -> list[str]:
    ordered = _all_of(columns, wanted)
    return ordered if len(ordered) == len(columns) else columns


def _numbered(names: list[str]) -> list[str]:
    """Columns of one stem go by their numbers, because sorted names put x_10 before x_2."""
    return sorted(names, key=numbers.__getitem__) if (numbers := column_numbers(names)) else names


def column_numbers(names: Sequence[str]) -> dict[str, int]:
    """Each name's number, if all are one stem with a number."""
    parts = {name: match for name in names if (match := _INDEXED.fullmatch(plain(name)))}
    one_stem = len(parts) == len(names) and len({match[1] for match in parts.values()}) == 1
    return {name: int(match[2]) for name, match in parts.items()} if one_stem else {}


def _listing(names: Sequence[str]) -> str:
    return "it has " + ", ".join(f"{name:.30}" for name in names[:20]) + (", ..." if len(names) > 20 else "")
