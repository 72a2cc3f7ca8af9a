"""Streams one episode of a LeRobot dataset to a running service, as if the robot were moving, and can jam a joint.

python examples/stream_episode.py DATASET --episode 3 --jam kRightElbow --at 4
"""

import json
from pathlib import Path

import click
import numpy as np
import pyarrow.dataset

import offmap

STATE = "observation.state"


def read_episode(root: Path, number: int) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
    """The joints' names, and each row's time, readings and the commands that were sent next."""
    names = json.loads((root / "meta/info.json").read_text())["features"][STATE]["names"]
    rows = pyarrow.dataset.dataset(root / "data").to_table(filter=pyarrow.dataset.field("episode_index") == number)
    times, states, actions = (np.array(rows[column].to_pylist()) for column in ("timestamp", STATE, "action"))
    return np.ravel(names).tolist(), times, states, actions


def jammed(states: np.ndarray, joint: int, row: int) -> np.ndarray:
    """From that row on the joint stays where it is, with a little of an encoder's noise."""
    faulty, noise = states.copy(), np.random.default_rng(0).normal(0, 1e-4 * states[:, joint].std(), len(states) - row)
    faulty[row:, joint] = states[row - 1, joint] + noise
    return faulty


def stream(monitor: offmap.Monitor, times: np.ndarray, states: np.ndarray, actions: np.ndarray) -> offmap.Verdict:
    verdict = monitor.reset({STATE: states[0]}, time=times[0])
    for action, state, time in zip(actions, states[1:], times[1:], strict=False):
        if verdict.halted:
            break
        verdict = monitor.step(action, {STATE: state}, time=time)
    return verdict


@click.command()
@click.argument("dataset", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--episode", default=0)
@click.option("--jam", metavar="JOINT", help="The joint that stops moving.")
@click.option("--at", default=4.0, help="When it stops, in seconds.")
@click.option("--url", default="http://127.0.0.1:8470")
@click.option("--agent", default="robot")
def main(dataset: Path, episode: int, jam: str | None, at: float, url: str, agent: str) -> None:
    names, times, states, actions = read_episode(dataset, episode)
    if jam:
        states = jammed(states, names.index(click.Choice(names)(jam)), max(1, int(times.searchsorted(at))))
    with offmap.connect(url, agent=agent, on_halt=lambda verdict: click.echo("stopping the motors")) as monitor:
        verdict = stream(monitor, times, states, actions)
    click.echo(f"{times[verdict.step]:.2f} s, step {verdict.step}: {verdict.reason or 'no halt'}")


if __name__ == "__main__":
    main()
