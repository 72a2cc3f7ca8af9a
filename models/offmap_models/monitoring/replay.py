"""Scoring logged episodes as the service would have."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, groupby

import numpy as np

from offmap.spaces import Array, Steps
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.episode_batches import EpisodeCursor, run_batched
from offmap_models.storage.model_folder import Model, Source

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replay:
    """One entry a row. Scoring carries on past a halt, as in shadow mode."""

    episode: Episode
    detector: Detector
    first_step: int
    scores: dict[str, Array]
    cusum: Array | None
    fired: Array
    invalid: Array
    reason: str | None

    @property
    def halt_step(self) -> int | None:
        halts = np.flatnonzero(self.fired | self.invalid)
        return self.first_step + int(halts[0]) if len(halts) else None

    @property
    def cause(self) -> str | None:
        if self.halt_step is None:
            return None
        return "invalid" if self.invalid[self.halt_step - self.first_step] else "novelty"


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
        yield from replay_with(detector, run)


def replay_with(detector: Detector, episodes: Sequence[Episode], explain: bool = True) -> Iterator[Replay]:
    reasons: dict[int, str] = {}

    # The last column of a lane's state is its episode's number until it halts: only a first halt is explained.
    def step(lane_states: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        states, numbers = lane_states[:, :-1], lane_states[:, -1]
        judged = detector.step(states, steps, rows)
        halts = judged.fired | judged.invalid
        for lane in np.flatnonzero(halts & (numbers > 0) & explain):
            reasons[int(numbers[lane])] = detector.reason(states[lane : lane + 1], steps[lane : lane + 1], rows[lane])
        results = {"scores": judged.scores, "fired": judged.fired, "invalid": judged.invalid}
        cusum = {} if judged.cusum is None else {"cusum": judged.cusum}
        return np.column_stack([judged.states, numbers * ~halts]), results | cusum

    def track(number: int, episode: Episode) -> EpisodeCursor:
        row, state = start_of(detector, episode)
        pieces = episode.steps(detector.model.spaces, detector.h_size, f"model {detector.model.name}", first=row == 0)
        return EpisodeCursor(pieces, np.append(state, np.float32(number)), row)

    results = run_batched(step, map(track, count(1), episodes))
    for number, (episode, result) in enumerate(zip(episodes, results, strict=True), 1):
        yield Replay(
            episode,
            detector,
            first_step=episode.first_step,
            scores=dict(zip(detector.names, result["scores"].T, strict=True)),
            cusum=result.get("cusum"),
            fired=result["fired"],
            invalid=result["invalid"],
            reason=reasons.pop(number, None),
        )


def start_of(detector: Detector, episode: Episode) -> tuple[int, Array]:
    """The row and state to begin with. An excerpt is resumed by the detector that it came from; others start afresh."""
    fresh, resume = detector.initial_state(), episode.resume
    if resume and resume.judge == detector.digest and resume.state.size == fresh.size:
        return resume.row, resume.state.ravel().astype(np.float32)
    return 0, fresh
