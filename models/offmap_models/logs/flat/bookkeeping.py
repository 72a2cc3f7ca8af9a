"""Telling bookkeeping from what a robot senses: by a column's name, and failing that by its values."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache

import numpy as np

from offmap.spaces import Array


class Role(Enum):
    """`STEP` and `TIME` are the log's own clocks. A `COUNTER` or a `STAMP` may only be some other part's."""

    STREAM = auto()
    EPISODE = auto()
    FIRST = auto()
    LAST = auto()
    NOT_LAST = auto()
    STEP_TYPE = auto()
    STEP = auto()
    TIME = auto()
    COUNTER = auto()
    STAMP = auto()
    FRACTION = auto()
    SEQUENCE = auto()
    OUTCOME = auto()
    FOLLOWING = auto()
    OTHER = auto()

    @property
    def reason(self) -> str:
        """Why a column of this role is no observation."""
        return next((reason for reason, roles in _REASONS.items() if self in roles), "bookkeeping")


IDS = (Role.STREAM, Role.EPISODE)
FLAGS = (Role.FIRST, Role.LAST, Role.NOT_LAST, Role.STEP_TYPE)
_REASONS = {
    "marks episodes": IDS + FLAGS,
    "clock or counter": (Role.STEP, Role.TIME, Role.COUNTER, Role.STAMP, Role.FRACTION, Role.SEQUENCE),
    "reward or outcome": (Role.OUTCOME,),
    "of the next row": (Role.FOLLOWING,),
}

# The patterns match a name's words joined by "_", with the parts of its path joined by "/".
_ID = r"([_/]?(ids?|idx|index|indices|number|num|no|nr|name))?"
_COUNT = rf"({_ID}|_count|_counter)"
_UNIT = r"(_?(in_)?([mun]?s|[mun]?secs?|(milli|micro|nano)?seconds|utc|unix|iso))?"
_ANY = r"(.*[_/])?"
_LEAF = r"(.*/)?"
_PATTERNS = {
    Role.EPISODE: rf"(episodes?|ep|eps|trajectory|traj|rollout|demo|trial){_COUNT}",
    Role.STREAM: rf"(env|environment|worker|agent|robot|run){_ID}",
    Role.FIRST: r"(steps/)?((is_)?first|episode_starts?|is_init|new_episode)",
    Role.LAST: r"((next|steps|infos?)/)?(is_|episode_|time_limit[_/])?"
    r"(dones?(_float)?|terminated?s?|truncated?s?|trunc|terminals?|terminations?|truncations?|time_?outs?|last)"
    r"|episode_end|end_of_episode",
    Role.NOT_LAST: r"not_?dones?",
    Role.STEP_TYPE: r"step_type",
    Role.STEP: rf"((episode|ep|env|sim)[_/])?(steps?|time_?steps?|frames?){_COUNT}|step_in_episode",
    Role.TIME: rf"t{_UNIT}|((sim|wall|ros|episode|elapsed|unix|epoch|rel|relative)_?)?(times?|time_?stamps?){_UNIT}"
    rf"|(elapsed|stamp|secs?|seconds|millis|micros|utime){_UNIT}",
    Role.FRACTION: rf"{_ANY}(nanosecs?|nsecs?)",
    Role.STAMP: rf"{_ANY}(time)?stamps?([_/].*)?|{_LEAF}(time|secs?|utime|date|date_?time){_UNIT}|{_ANY}time_boot_ms"
    rf"|{_ANY}time_(from_start|since_start|usec|utc_usec)(/.*)?",
    Role.COUNTER: r"index|idx|index_level_\d+|unnamed(_.*)?|iter(ation)?|tick",
    Role.SEQUENCE: rf"{_LEAF}(seq|sequence)(_?(id|number|num|no))?"
    rf"|(?!.*(encoder|wheel)){_ANY}counter(_\d+)?|(global|total)_.*steps?",
    Role.FOLLOWING: r"next[_/].*|.*_next(_\d+|/.*)?|(new|final|terminal)_(obs|observations?|states?)([_/].*)?",
    Role.OUTCOME: rf"{_ANY}(rewards?|success(es|ful)?|succeeded|anomaly|anomalous|outcome|labels?)([_/].*)?"
    rf"|{_ANY}(rew|rews|failure|failed|faulty?)|(fault|failure)_(id|code|type|flag|active|injected|mode)"
    r"|((ep|episodic|cum|cumulative|total|discounted|mc)_)?returns?(_to_go)?|rtg|score|costs?|fail|(is_)?(crashed|novel|novelty)",
    Role.OTHER: rf"(infos?|log|episode)[_/].*|discounts?|masks|seeds?|dt|epoch|id|uuid"
    rf"|(task|chunk|file|batch|sample|row)_(index|idx)|{_LEAF}(header|layout)/.*|{_ANY}integral_dt"
    r"|log_?(probs?|p)([_/].*)?|logits?([_/].*)?|advantages?|vf_preds|q_values?(_\d+)?|value_(estimate|preds?)"
    r"|entropy|epsilon|loss",
}
_COMPILED = {role: re.compile(pattern) for role, pattern in _PATTERNS.items()}
_POLICY_OUTPUT = re.compile(r"log_?probs?|advantages?")
_SENSED = re.compile(
    rf"{_ANY}(obs|observations?|states?|[xyzq]|pos|position|angle|joint|encoder|lat|lon|latitude|longitude|phase)"
    r"([_/].*)?|.*\d"
)
_FEWEST_ROWS = 20
LARGEST = 1e30
"""No clock reads more, and sums of such values stay finite."""
# Since 2001, in seconds or in any finer unit.
EPOCH_SECONDS = 1e9


@lru_cache(maxsize=1 << 15)
def words(name: str) -> str:
    """`/arm/Header.stampSec [s]` becomes `arm/header/stamp_sec_s`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().replace("\N{MICRO SIGN}", "u")
    parts = (re.findall(r"[^\W\d_]+|\d+", part) for part in re.split(r"[./]", name))
    return "/".join("_".join(part) for part in parts if part)


def roles_by_name(names: Iterable[str]) -> dict[str, Role]:
    """The role of each name that has one."""
    spelled = {name: words(name) for name in names}
    roles = {
        name: role
        for name, text in spelled.items()
        if (role := next((role for role, pattern in _COMPILED.items() if pattern.fullmatch(text)), None))
    }
    roles |= {fraction: Role.FRACTION for fraction, _ in fractions(spelled).values()}
    # A sensor has a value too, so this one is a critic's only beside a policy's other outputs.
    if any(map(_POLICY_OUTPUT.fullmatch, spelled.values())):
        roles |= {name: Role.OTHER for name, text in spelled.items() if text in ("value", "values")}
    return roles


def fractions(names: Iterable[str]) -> dict[str, tuple[str, float]]:
    """ROS splits a stamp into whole seconds and a fraction. For each such stamp: its fraction, and that one's unit."""
    spelled = {words(name): name for name in names if "sec" in name.lower()}
    return {
        spelled[whole]: (name, 1e-6 if part[2] == "u" else 1e-9)
        for text, name in spelled.items()
        if (part := re.fullmatch(r"(.*?)(n|nano|u)sec(s?)", text)) and (whole := f"{part[1]}sec{part[3]}") in spelled
    }


def may_be_bookkeeping(name: str) -> bool:
    """Whether to ask `role_by_values`: a position may well rise as steadily as a clock."""
    return bool(re.search(r"(?i)id$|time", name)) or not _SENSED.fullmatch(words(name))


def role_by_values(name: str, values: Array) -> Role | None:
    """Whether the first rows of a column with an unknown name count, tell the time, or hold an id."""
    values = values[abs(values) < LARGEST]
    whole = (values == np.rint(values)).all()
    # In a motor's log, "id" may also be a current.
    if whole and re.fullmatch(rf"{_ANY}ids?", words(name)):
        return Role.OTHER
    if len(values) < _FEWEST_ROWS:
        return None
    rises = np.diff(values)
    if np.mean(rises == 1) > 0.8 and whole and not (rises == -1).any():
        return Role.COUNTER
    if values.min() > EPOCH_SECONDS and np.mean(rises >= 0) > 0.95 and np.ptp(values) < 0.1 * values.min():
        return Role.STAMP
    timely = re.search(r"time|clock|elapsed|(^|_)(ts?|[mun]s|secs?|seconds)(_|$)", words(name))
    return Role.STAMP if timely and np.mean(rises > 0) > 0.95 else None
