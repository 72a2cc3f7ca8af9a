"""Staged faults in a real robot's video, in the logged light and in another, and what the camera costs the joints.

python -m benchmarks.robots.cameras DATASET [--encoder NAME] [--quarters 1 3]
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from offmap.spaces import Spaces, Steps
from offmap_models.detection.budget import Budget
from offmap_models.drills.faults import cameras as camera_faults
from offmap_models.drills.faults import joints as joint_faults
from offmap_models.drills.faults.staging import Stage
from offmap_models.drills.log_drill import HeldOut, drill, run_trials
from offmap_models.drills.log_report import fault_facts
from offmap_models.logs.episode import Episode
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.detector import Detector
from offmap_models.training.calibration import calibrate
from offmap_models.training.effort import Effort
from offmap_models.training.fitting import train
from offmap_models.training.spaces import infer_spaces
from offmap_models.worlds.families import PRESETS

BUDGET = Budget(0.05)


@contextmanager
def fitted(spaces: Spaces, episodes: Sequence[Episode], encoder: str | None = None) -> Iterator[Detector]:
    """As `offmap train` makes it."""
    preset = PRESETS["pretrained" if any(key.content for key in spaces.observations.values()) else "none"]
    with TemporaryDirectory() as folder:
        model = train(
            [], spaces, replace(preset, config={"encoder": encoder}) if encoder else preset, Effort(), Path(folder)
        )
        yield Detector(replace(model, calibrations=calibrate(model, episodes, BUDGET)))


def whole(episodes: Sequence[Episode], spaces: Spaces) -> list[Steps]:
    return [np.concatenate(list(episode.valid_steps(spaces))) for episode in episodes]


def without_cameras(spaces: Spaces) -> Spaces:
    return replace(spaces, observations={name: key for name, key in spaces.observations.items() if not key.content})


def measure(spaces: Spaces, nominal: Sequence[Episode], tested: Sequence[Episode], encoder: str | None) -> None:
    for own in (spaces, without_cameras(spaces)):
        steps = whole(tested, own)
        with fitted(own, nominal, encoder if own is spaces else None) as detector:
            faults = joint_faults.FAULTS | camera_faults.FAULTS
            result = drill([HeldOut(detector, steps)], Stage.of(own, steps), faults, repeats=2)
            joints = np.mean([result.caught()[name] for name in joint_faults.FAULTS])
            print(
                f"{', '.join(own.observations)}: {result.false_halts} of {len(steps)} false, joint faults {joints:.1%}"
            )
            if own is spaces:
                for name in camera_faults.FAULTS:
                    print(f"  {name}: {fault_facts(result.trials[name])}")
                for number, episode in enumerate(steps):
                    for name in (name for name, key in spaces.observations.items() if key.content == "camera"):
                        frames = episode["observation"][name]
                        frames[:] = camera_faults.another_light(frames, np.random.default_rng(number))
                halts, _ = run_trials(detector, steps, [[] for _ in steps])
                print(f"  in another light: {sum(row is not None for row in halts)} false", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--encoder")
    parser.add_argument("--quarters", type=int, nargs="+", default=[1, 3], help="Test every fourth episode from these.")
    args = parser.parse_args()
    episodes = find_episodes([args.dataset])
    for quarter in args.quarters:
        nominal = [episode for number, episode in enumerate(episodes) if number % 4 != quarter]
        measure(infer_spaces(nominal), nominal, episodes[quarter::4], args.encoder)


if __name__ == "__main__":
    main()
