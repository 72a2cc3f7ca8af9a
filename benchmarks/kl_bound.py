"""How often the paper's KL bound fires on nominal episodes, as one model is trained for longer and longer.

EPISODES is the `episodes` folder of one environment in a run of `offmap bench novelty`. Each stage resumes the one
before, and ends with a falling learning rate of its own. The same command resumes.
"""

import json
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure

from offmap_models.drills.catches import false_halts
from offmap_models.lab.benchmark.playing import NOMINAL, TRAINING
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.replay import replay
from offmap_models.storage.model_folder import Model
from offmap_models.training.effort import Effort
from offmap_models.training.fitting import train
from offmap_models.training.spaces import infer_spaces
from offmap_models.worlds.families import PRESETS

PAPERS_RATE = 0.01


def measured(model: Model, episodes: Path) -> dict[str, float]:
    results = list(replay(model, find_episodes([episodes / NOMINAL]), "kl-bound"))
    halts = false_halts([each.fired for each in results], None)
    means = {name: np.concatenate([each.scores[name][1:] for each in results]).mean() for name in ("kl", "kl_bound")}
    figures = {"steps": halts.false_per_step, "episodes": halts.false_per_episode} | means
    return {name: round(float(value), 4) for name, value in figures.items()}


def plot(stages: dict[str, dict[str, float]], path: Path) -> None:
    figure, updates = Figure((8, 3), layout="constrained"), [int(each) for each in stages]
    shares, nats = figure.subplots(1, 2, subplot_kw={"xscale": "log", "xlabel": "updates"})
    for name in ("episodes", "steps"):
        shares.plot(updates, [100 * each[name] for each in stages.values()], "o-", label=f"of {name}")
    shares.axhline(100 * PAPERS_RATE, color="grey", linestyle=":", label="the paper's")
    shares.set(ylabel="false positives, %", ylim=(-3, 103))
    for name in ("kl", "kl_bound"):
        nats.plot(updates, [each[name] for each in stages.values()], "o-", label=name)
    nats.set(ylabel="mean on nominal steps, nats")
    shares.legend()
    nats.legend()
    figure.savefig(path)


@click.command()
@click.argument("episodes", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--work", type=click.Path(path_type=Path), required=True)
@click.option("--arch", type=click.Choice(list(PRESETS)), default="small")
@click.option("--stages", "count", default=7, help="The first has 100 updates, and each doubles the total.")
def main(episodes: Path, work: Path, arch: str, count: int) -> None:
    training, results = find_episodes([episodes / TRAINING]), work / "kl-bound.json"
    work.mkdir(parents=True, exist_ok=True)
    stages = json.loads(results.read_text()) if results.exists() else {}
    for updates in (100 * 2**stage for stage in range(len(stages), count)):
        model = train(training, infer_spaces(training), PRESETS[arch], Effort(updates=updates), work)
        stages[str(updates)] = measured(model, episodes)
        results.write_text(json.dumps(stages, indent=1) + "\n")
        click.echo(f"{updates} updates: {stages[str(updates)]}")
    plot(stages, work / "kl-bound.png")


if __name__ == "__main__":
    main()
