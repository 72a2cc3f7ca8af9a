from pathlib import Path
from tempfile import TemporaryDirectory

import click

from offmap.commands.remote import Remote, remote_command
from offmap.errors import InputError, printable
from offmap_models.commands import options


@click.command(short_help="Stop the halts that were marked false from recurring.")
@click.argument("model_name", metavar="MODEL")
@options.out_option
@click.option("--served-as", metavar="NAME", help="The model's name in the service.  [default: MODEL's]")
@remote_command
def recalibrate(remote: Remote, model_name: str, out: Path, served_as: str | None) -> None:
    """Take the halts that were marked false for nominal, and say which of those marked real are still caught."""
    from offmap.commands.evidence import download_evidence
    from offmap_models.loading.open_model import open_model
    from offmap_models.logs.formats import find_episodes
    from offmap_models.storage.model_folder import require_free
    from offmap_models.training import false_alarms

    model = open_model(model_name)
    if not model.lives_in(out):
        require_free(out)
    name = served_as or model.name
    with TemporaryDirectory() as folder:
        false = download_evidence(remote, "false", Path(folder, "false"), name)
        real = download_evidence(remote, "real", Path(folder, "real"), name)
        if not false:
            raise InputError(f"no novelty halt of model {name} is marked false and has evidence")
        result = false_alarms.recalibrate(model, find_episodes(false), find_episodes(real))
    click.echo(f"raised {result.raised} limits above {len(false)} false halts")
    for path, halt in real.items():
        was, still = result.before[str(path)], result.after[str(path)]
        outcome = "still caught" if still else "NO LONGER CAUGHT in its evidence" if was else "not caught before either"
        click.echo(printable(f"real halt {halt['id']} of {halt['agent']}: {outcome}"))
    model.save(out, result.calibrations)
    click.echo(f"wrote {out}")
