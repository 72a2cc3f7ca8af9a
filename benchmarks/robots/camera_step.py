"""The time that one step of one robot with two cameras takes on one core, from full-size frames to the verdict.

python -m benchmarks.robots.camera_step DATASET [--encoder NAME]
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.robots.cameras import fitted
from offmap_models.logs.episode import Episode, Rows
from offmap_models.logs.formats import find_episodes
from offmap_models.training.spaces import infer_spaces

SECOND = "second camera"


def with_second(episode: Episode, camera: str) -> Episode:
    """The second camera shows the first one's picture, mirrored."""

    def read(names: Sequence[str]) -> Iterator[Rows]:
        for rows in episode.read(list(dict.fromkeys(camera if name == SECOND else name for name in names))):
            yield {name: rows[camera][:, :, ::-1] if name == SECOND else rows[name] for name in names}

    return replace(episode, columns={**episode.columns, SECOND: episode.columns[camera]}, read=read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--encoder")
    args = parser.parse_args()
    episodes = find_episodes([args.dataset])[:22]
    camera = next(name for name, key in infer_spaces(episodes).observations.items() if key.content == "camera")
    episodes = [with_second(episode, camera) for episode in episodes]
    spaces, times = infer_spaces(episodes), []
    with fitted(spaces, episodes[:19], args.encoder) as detector:
        for episode in episodes[19:]:
            state, row = detector.initial_state()[None], 0
            for rows in episode.read([*spaces.observations, "action"]):
                for index, action in enumerate(rows["action"]):
                    observation = {name: rows[name][index] for name in spaces.observations}
                    started = time.process_time()
                    step = spaces.pack(observation, action if row else None)
                    state, row = detector.step(state, step, np.array([row])).states, row + 1
                    times.append(1000 * (time.process_time() - started))
    print(
        f"{len(times)} steps, processor time: median {np.median(times):.1f} ms, p99 {np.quantile(times, 0.99):.1f} ms"
    )


if __name__ == "__main__":
    main()
