"""Mistakes in a log that reading it does not reveal. They stop a fit, and are warnings anywhere else."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from offmap.errors import InputError
from offmap.spaces import Spaces
from offmap_models.checks.actions import shift_by_model, shift_by_regression
from offmap_models.checks.timing import timing_question
from offmap_models.logs.episode import Episode, Question, Unanswered
from offmap_models.logs.options import Timing
from offmap_models.storage.model_folder import Model

logger = logging.getLogger(__name__)
_SHIFTED = "the actions look shifted by one row: each row is explained far better by the action"
_EVIDENCE: dict[Timing, str] = {"next": "in the row before it", "previous": "one row later"}
_REMEDIES: dict[Timing, str] = {
    "next": "If rows hold the action chosen after their observation, pass --action-timing next; "
    "if they hold the one that led to it, and the actuator acts late, pass --action-timing previous",
    "previous": "If rows hold the action that led to their observation, pass --action-timing previous; "
    "if they do hold the one chosen after it, pass --action-timing next",
}


def require_sound(episodes: Sequence[Episode], spaces: Spaces, model: Model | None = None) -> None:
    """Refuses episodes on which a model with these `spaces` must not be trained, calibrated or adapted."""
    for problem in _unlike_live(episodes, spaces):
        raise InputError(problem)
    for problem, needs_timing in _shifts(episodes, model):
        if needs_timing:
            raise InputError(problem)
        logger.warning("%s", problem)
    if found := questions(episodes):
        raise Unanswered(f"{episodes[0].name}: {questions_text(found)}", answers(found))


def questions(episodes: Sequence[Episode]) -> list[Question]:
    """What the logs leave open, and a model must not be trained on a guess of."""
    found = list({question[1:]: question for episode in episodes for question in episode.questions}.values())
    unstated = [episode for episode in episodes if episode.timing == "next" and not episode.timing_stated]
    return [*found, timing] if (timing := timing_question(unstated)) else found


def answers(found: Sequence[Question]) -> list[str]:
    """As the words of a command line."""
    values = defaultdict(list)
    for question in found:
        values[question.flag].append(question.value)
    return [word for flag, each in values.items() for word in (f"--{flag}", ",".join(each))]


def questions_text(found: Sequence[Question]) -> str:
    doubts = "; ".join(question.doubt for question in found[:8]) + ("; and more" if len(found) > 8 else "")
    text = f"{doubts}. Pass {' '.join(word if '|' in word else shlex.quote(word) for word in answers(found))}"
    if columns := [question.value for question in found if question.flag == "ignore-columns"]:
        kept = shlex.quote(f"*,{columns[0]}")
        text += f" (or --observation-columns {kept} for a reading, or --episode-columns for an id)"
    return text


def warn_about(episodes: Sequence[Episode], model: Model | None = None) -> None:
    """Warns of what `require_sound` would refuse."""
    for problem in _unlike_live(episodes, model.spaces if model else None):
        logger.warning("%s", problem)
    for problem, _ in _shifts(episodes, model):
        logger.warning("%s", problem)


def _unlike_live(episodes: Sequence[Episode], spaces: Spaces | None) -> Iterator[str]:
    """Logged values that differ from those that an agent will send. Keys that a model leaves out do not count."""
    keys = set(spaces.observations if spaces else ())
    for episode in episodes:
        if lossy := [key for key in episode.lossy if key in keys or keys.isdisjoint(episode.keys)]:
            yield (
                f'{episode.name}: "{lossy[0]}" is stored as JPEG, so it does not score like raw live frames: '
                "record with jpeg_encoding=False, or pass --lossy-images if live frames are compressed alike"
            )
            break
    if spaces and spaces.actions.kind == "continuous" and not spaces.actions.bounded:
        for episode in [episode for episode in episodes if episode.unit_actions][:1]:
            yield (
                f"{episode.name}: Dreamer logs its actions scaled to -1..1, and the environment's limits are unknown: "
                "state them, as in --action-limits=-2:2, or as -1:1 if the environment takes them unscaled"
            )


def _shifts(episodes: Sequence[Episode], model: Model | None) -> Iterator[tuple[str, bool]]:
    """Each problem, and whether the other `--action-timing` would mend it while nobody has stated the timing."""
    for timing, stated in dict.fromkeys((episode.timing, episode.timing_stated) for episode in episodes):
        alike = [episode for episode in episodes if (episode.timing, episode.timing_stated) == (timing, stated)]
        if shift := shift_by_regression(alike) or (model and shift_by_model(model, alike)):
            needs_timing = not stated and shift != timing
            remedy = _REMEDIES[shift] if needs_timing else "Unless the actuator lags, the logger is off by a step"
            yield f"{alike[0].name}: {_SHIFTED} {_EVIDENCE[shift]}. {remedy}", needs_timing
