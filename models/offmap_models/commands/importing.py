"""`offmap import`."""

from pathlib import Path

import click

from offmap_models.commands import options


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(float(part) for part in text.split(","))


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"write {text!r} as NAME=VALUE")
    return name.strip(), value


@click.command("import", short_help="Convert another framework's trained Dreamer.")
@click.argument("run", type=click.Path(path_type=Path))
@options.out_option
@click.option("--env", metavar="ID", help="For the action space: a gymnasium id, dmc_DOMAIN_TASK or module:factory.")
@click.option(
    "--action-limits",
    nargs=2,
    type=_numbers,
    metavar="LOW HIGH",
    help="Limits of continuous actions, in place of --env: one number each, or one per dimension with commas.",
)
@click.option("--config", type=click.Path(path_type=Path), help="The run's config, if it is not in the run's folder.")
@click.option(
    "--set", "assignments", multiple=True, type=_assignment, metavar="NAME=VALUE", help="A setting that the run lacks."
)
@click.option("--defaults", is_flag=True, help="A dreamerv3-torch run left all other settings at their defaults.")
def import_model(
    run: Path,
    out: Path,
    env: str | None,
    action_limits: tuple[tuple[float, ...], tuple[float, ...]] | None,
    config: Path | None,
    assignments: tuple[tuple[str, str], ...],
    defaults: bool,
) -> None:
    """Convert a Dreamer trained with sheeprl, NM512/dreamerv3-torch or danijar/dreamerv3.

    RUN is a run's folder or one checkpoint file. The framework need not be installed, and no code in the files is run.
    """
    from offmap.spaces import shape_text
    from offmap_models.importers.runs import import_run
    from offmap_models.importers.settings import Flags, parse_value
    from offmap_models.lab.catalog import make_env

    settings = {name: parse_value(value) for name, value in assignments}
    model = import_run(run, out, Flags(settings, config, env, action_limits, defaults, make_env))
    keys = ", ".join(f"{name!r} ({shape_text(key.shape)})" for name, key in model.spaces.observations.items())
    click.echo("imported {framework} from {checkpoint}".format(**model.description.origin))
    click.echo(f"it takes {keys}; actions: {model.spaces.actions}; h: {model.h_size}")
    click.echo(f"wrote {out}, uncalibrated: it halts nobody until `offmap calibrate` has run")
