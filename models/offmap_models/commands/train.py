import re
from pathlib import Path
from typing import Any

import click

from offmap_models.commands import log_options, options
from offmap_models.worlds.families import PRESETS


def _size(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)(?:x(\d+))?", text.lower())
    sides = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 8 <= min(sides) <= max(sides) <= 256:
        raise click.BadParameter("write it as 64 or as 48x64 (height x width), with sides from 8 to 256")
    return sides


@click.command()
@options.out_option
@click.option(
    "--minutes", type=options.Positive(), help="Train a network for this long.  [default: 5; under 1 for dynamics]"
)
@click.option("--updates", type=click.IntRange(1), help="Train for this many updates, whatever the hardware.")
@click.option(
    "--arch", type=click.Choice(list(PRESETS)), help="The kind and size of model.  [default: chosen from the logs]"
)
@click.option(
    "--encoder", metavar="NAME|FOLDER", help="The pretrained encoder for real cameras: a model hub's name, or a folder."
)
@click.option("--keys", multiple=True, help="Observation keys to use, separated by commas.  [default: all]")
@click.option(
    "--image-size", callback=_size, metavar="HxW", help="Resize images to this.  [default: by the kind of model]"
)
@click.option("--batch-size", type=click.IntRange(1, 4096), help="Sequences per update.  [default: the preset's]")
@click.option("--device", default="auto", help="Where to train. auto is CUDA where there is one.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0)
@click.option("--half", is_flag=True, help="Store the weights in half precision.")
@options.calibration_options
@log_options.episodes
def train(
    logs: log_options.Logs,
    out: Path,
    keys: tuple[str, ...],
    calibration: options.CalibrationFlags,
    **others: Any,
) -> None:
    """Fit a model to good episodes, and calibrate it. After Ctrl-C, the same command resumes."""
    from offmap_models.pipeline import training
    from offmap_models.storage.model_folder import require_free

    require_free(out)
    named = [key.strip() for listed in keys for key in listed.split(",")]
    settings = calibration.settings(logs, keys=named, **others)
    result = training.train(logs.find_in(logs.paths), out, settings, click.echo)
    click.echo("\n".join(result.lines(settings.hz, calibration.agents)))
