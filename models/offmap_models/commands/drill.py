import json

import click

from offmap.errors import printable
from offmap_models.commands import log_options, options


@click.command()
@click.argument("model_name", metavar="MODEL")
@click.option("--trials", type=click.IntRange(1, 10_000), default=40, help="About how often to stage each fault.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@options.scoring_device_option
@log_options.episodes
def drill(model_name: str, logs: log_options.Logs, trials: int, seed: int, as_json: bool, device: str) -> None:
    """Stage faults in copies of nominal episodes, and say what the model catches."""
    from offmap_models.drills.held_out import drill_all, find_held_out
    from offmap_models.drills.log_report import drill_facts, drill_lines
    from offmap_models.loading.open_model import open_model

    model = open_model(model_name)
    held_out, note = find_held_out(model, logs.find(model), device)
    if note:
        click.echo(note, err=True)
    result = drill_all(held_out, trials, seed, offsets=True)
    click.echo(json.dumps(drill_facts(result)) if as_json else "\n".join(map(printable, drill_lines(result))))
