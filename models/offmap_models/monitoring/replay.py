"""Scoring logged episodes as the service would have."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import numpy as np

from offmap.protocol.finding import Finding
from offmap.protocol.halt import Cause
from offmap.protocol.messages import Source
from offmap.robots.alignment import silence_reason
from offmap.spaces import Array, Steps
from offmap_models.common.threads import ahead
from offmap_models.logs.episode import Episode, piece_rows
from offmap_models.monitoring.detector import Detector, Explanation
from offmap_models.monitoring.episode_batches import BATCH_EPISODES, EpisodeCursor, run_batched
from offmap_models.storage.model_folder import Model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replay:
    """One entry a row. Scoring carries on past a halt, as in shadow mode.

    A bag whose topic falls silent is halted at its last step, as the live node would be.
    """

    episode: Episode
    detector: Detector
    first_step: int
    scores: dict[str, Array]
    cusum: Array | None
    fired: Array
    invalid: Array
    reason: str | None
    finding: Finding | None = None
    mistimed: Array | None = None
    nearness: Array | None = None
    failure_step: int | None = None
    """The step at which the attempt at the task failed, if it did."""
    failure: Finding | None = None
    failure_reason: str | None = None

    @property
    def halt_step(self) -> int | None:
        halts = np.flatnonzero(self.fired | self.invalid)
        if len(halts):
            return self.first_step + int(halts[0])
        if self.episode.refusal:
            return self.episode.refusal.step
        return self.first_step + len(self.fired) - 1 if self.episode.silence else None

    @property
    def cause(self) -> Cause | None:
        if self.halt_step is None:
            return None
        row = self.halt_step - self.first_step
        if not (self.fired | self.invalid).any():
            return "invalid" if self.episode.refusal else "unreachable"
        return "invalid" if self.invalid[row] or (self.mistimed is not None and self.mistimed[row]) else "novelty"


def logs_h(model: Model, episode: Episode) -> bool:
    return "h" in episode.columns and math.prod(episode.columns["h"].shape) == model.h_size


def replay(
    model: Model,
    episodes: Sequence[Episode],
    rule: str | None = None,
    device: str = "cpu",
    ignore_h: bool = False,
) -> Iterator[Replay]:
    """An episode's own `h` is used where the model is calibrated for it, or is not calibrated at all."""
    takes_h = not ignore_h and ("agent" in model.calibrations or not model.calibrations)

    def source_of(episode: Episode) -> Source:
        return "agent" if takes_h and logs_h(model, episode) else "model"

    detector_for = cache(lambda source: Detector(model, source, rule, device))
    for source, grouped in groupby(episodes, source_of):
        detector, run = detector_for(source), list(grouped)
        if detector.longest_episode and (longer := sum(episode.rows > detector.longest_episode for episode in run)):
            message = "%d episodes outlast the calibrated ones (%d rows), so the false-halt rate does not hold for them"
            logger.warning(message, longer, detector.longest_episode)
        if unknown := {episode.task for episode in run if episode.task and detector.tasks} - set(detector.tasks):
            logger.warning("the model knows no task %.80r, so attempts at it are not judged", min(unknown))
        yield from replay_with(detector, run)


def replay_with(detector: Detector, episodes: Sequence[Episode], explain: bool = True) -> Iterator[Replay]:
    explained: dict[int, Explanation] = {}
    failures: dict[int, tuple[int, Explanation]] = {}
    offsets: dict[int, int] = {}

    # Two columns follow each state: its episode's number until it halts, and until it fails. Only the first of
    # each is explained.
    def step(numbered: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        states, numbers, unfailed = numbered[:, :-2], numbered[:, -2], numbered[:, -1]
        decided = detector.step(states, steps, rows)
        halts = decided.fired | decided.invalid
        for index in np.flatnonzero(halts & (numbers > 0) & explain):
            number, row, one = int(numbers[index]), int(rows[index]), slice(index, index + 1)
            explained[number] = detector.explain(states[one], steps[one], row, row + offsets[number])
        if decided.failed is not None:
            for index in np.flatnonzero(decided.failed & (unfailed > 0)):
                number, row, one = int(unfailed[index]), int(rows[index]), slice(index, index + 1)
                at = row + offsets[number]
                failures[number] = at, detector.explain_failure(states[one], steps[one], row, at)
            unfailed = unfailed * ~decided.failed
        results = {"scores": decided.scores, "fired": decided.fired, "invalid": decided.invalid}
        optional = {"cusum": decided.cusum, "mistimed": decided.mistimed, "nearness": decided.nearness}
        results |= {name: values for name, values in optional.items() if values is not None}
        return np.column_stack([decided.states, numbers * ~halts, unfailed]), results

    # An episode that is read in one piece holds no file or decoder open. So more fit in a batch, and are read ahead.
    short = max((episode.rows for episode in episodes), default=0) <= piece_rows(detector.dtype.itemsize)

    def track(numbered: tuple[int, Episode]) -> EpisodeCursor:
        number, episode = numbered
        row, state = start_of(detector, episode)
        offsets[number] = episode.first_step - row
        pieces = episode.steps(detector.model.spaces, detector.h_size, f"model {detector.model.name}", first=row == 0)
        return EpisodeCursor(
            iter(list(pieces)) if short else pieces, np.append(state, np.full(2, number, np.float32)), row
        )

    width, numbered = BATCH_EPISODES * (3 if short else 1), enumerate(episodes, 1)
    results = run_batched(step, ahead(track, numbered, width) if short else map(track, numbered), width)
    for number, (episode, result) in enumerate(zip(episodes, results, strict=True), 1):
        finding, reason = explained.pop(number, _stated_halt(episode))
        failure_step, failure = failures.pop(number, (None, None))
        yield Replay(
            episode,
            detector,
            first_step=episode.first_step,
            scores=dict(zip(detector.names, result["scores"].T, strict=True)),
            cusum=result.get("cusum"),
            fired=result["fired"],
            invalid=result["invalid"],
            reason=reason,
            finding=finding,
            mistimed=result.get("mistimed"),
            nearness=result.get("nearness"),
            failure_step=failure_step,
            failure=failure.finding if failure else None,
            failure_reason=failure.reason if failure else None,
        )


def _stated_halt(episode: Episode) -> tuple[Finding | None, str | None]:
    """The finding and reason of a halt that no row shows."""
    if episode.refusal:
        return None, episode.refusal.reason
    return episode.silence, silence_reason(episode.silence) if episode.silence else None


def start_of(detector: Detector, episode: Episode) -> tuple[int, Array]:
    """The row and state to begin with. An excerpt is resumed by the detector that it came from; others start afresh."""
    known = episode.task in detector.tasks
    unjudged = episode.first_step or episode.missing_before or (episode.task and detector.tasks and not known)
    fresh, resume = detector.initial_state(episode.task if known else None, bool(unjudged)), episode.resume
    if resume and resume.judge == detector.digest and resume.state.size == fresh.size:
        return resume.row, resume.state.ravel().astype(np.float32)
    return 0, fresh
