"""A robot's model over loopback: `python -m benchmarks.speed.streams MODEL LOGS`.

It gives the fleet's throughput as a share of the empty service's, and what a blocking and a pipelined step cost
a control loop. Agents repeat the first episode of LOGS.
"""

import json
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import numpy as np

import offmap
from benchmarks.speed import load, services
from offmap.spaces import Steps
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes

_AGENTS = 200
_LOOP_HZ = 500
_MAX_LAG = 8


def step_microseconds(port: int, steps: Steps, max_lag: int, seconds: float) -> float:
    """The median time that a paced loop spends in `step`."""
    observations = [{name: step["observation"][name] for name in steps["observation"].dtype.names} for step in steps]
    url, times = f"http://{load.HOST}:{port}", []
    with offmap.connect(url, agent=f"lag-{max_lag}", shadow=True, timeout=30, max_lag=max_lag, store=False) as monitor:
        while len(times) < seconds * _LOOP_HZ:
            monitor.reset(observations[0])
            for action, observation in zip(steps["action"][1:], observations[1:], strict=True):
                start = time.perf_counter()
                monitor.step(action, observation)
                times.append(time.perf_counter() - start)
                time.sleep(max(0, 1 / _LOOP_HZ - times[-1]))
    return 1e6 * median(times)


@click.command()
@click.argument("model_name", metavar="MODEL")
@click.argument("logs", type=click.Path(exists=True, path_type=Path))
@click.option("--seconds", default=3.0, help="The length of one measurement.")
def main(model_name: str, logs: Path, seconds: float) -> None:
    model = open_model(model_name)
    steps = np.concatenate(list(find_episodes([logs])[0].steps(model.spaces)))
    with TemporaryDirectory() as scratch:
        with services.running("empty", model.folder, Path(scratch)) as service:
            empty = load.run(load.StreamAgent, service.port, steps, _AGENTS, seconds)["steps_per_s"]
        with services.running("offmap", model.folder, Path(scratch)) as service:
            blocking, pipelined = (step_microseconds(service.port, steps, lag, seconds) for lag in (0, _MAX_LAG))
            rate = load.run(load.StreamAgent, service.port, steps, _AGENTS, seconds)["steps_per_s"]
    figures = {"steps_per_s": rate, "empty_steps_per_s": empty, "of_empty": rate / empty}
    figures |= {"blocking_us": blocking, "pipelined_us": pipelined, "of_blocking": pipelined / blocking}
    click.echo(json.dumps({name: float(f"{value:.4g}") for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
