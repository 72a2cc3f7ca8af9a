"""How a DoorKey model does on fresh episodes: false halts, and each novelty's catches and delay."""

from itertools import count, islice
from statistics import fmean

import click

from offmap_models.drills.trials import Trial, delays, first_halts, trial
from offmap_models.lab import doorkey
from offmap_models.lab.catalog import make_policy
from offmap_models.loading.open_model import open_model
from offmap_models.monitoring.detector import Detector
from offmap_models.storage.model_folder import Model

WINDOW = 15


def trials(model: Model, novelty: str | None, policy: str, episodes: int, seed: int) -> list[Trial]:
    """An episode in which the novelty never comes into play is not counted."""
    env = doorkey.make(novelty)
    act = make_policy(policy, env, seed)
    played = (trial(env, act, model.spaces, each, WINDOW) for each in count(seed))
    return list(islice((each for each in played if novelty is None or each.onset is not None), episodes))


@click.command()
@click.argument("model_name", metavar="[MODEL]", default="doorkey")
@click.option("--policy", default="shortest-path")
@click.option("--rule")
@click.option("--seed", default=1_000_000)
def main(model_name: str, policy: str, rule: str | None, seed: int) -> None:
    model = open_model(model_name)
    detector = Detector(model, rule=rule)
    halts = list(first_halts(detector, trials(model, None, policy, 1000, seed)))
    click.echo(f"nominal     {sum(halt is not None for halt in halts)} of {len(halts)} halted")
    for novelty in doorkey.NOVELTIES:
        novel = trials(model, novelty, policy, 300, seed)
        caught = delays(novel, first_halts(detector, novel), WINDOW)
        delay = f"{fmean(caught):.2f}" if caught else "-"
        click.echo(f"{novelty:11} {len(caught) / len(novel):.1%} caught, mean delay {delay}")


if __name__ == "__main__":
    main()
