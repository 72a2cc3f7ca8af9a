import logging
import re
from dataclasses import replace
from pathlib import Path

import click

from offmap_models.commands import log_options, options
from offmap_models.worlds.families import PRESETS

logger = logging.getLogger(__name__)
_DEFAULT_MINUTES = 5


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
@click.option("--minutes", type=options.Positive(), help=f"Training time.  [default: {_DEFAULT_MINUTES}]")
@click.option("--updates", type=click.IntRange(1), help="Train for this many updates, whatever the hardware.")
@click.option("--arch", type=click.Choice(list(PRESETS)), default="small", help="The kind and size of model.")
@click.option("--keys", multiple=True, help="Observation keys to use, separated by commas.  [default: all]")
@click.option("--image-size", callback=_size, metavar="HxW", help="Resize images to this.  [default: at most 64x64]")
@click.option("--batch-size", type=click.IntRange(1, 4096), help="Sequences per update.  [default: the preset's]")
@click.option("--device", default="auto", help="Where to train. auto is CUDA where there is one.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0)
@click.option("--half", is_flag=True, help="Store the weights in half precision.")
@options.calibration_options
@log_options.episodes
def train(
    logs: log_options.Logs,
    out: Path,
    minutes: float | None,
    updates: int | None,
    arch: str,
    keys: tuple[str, ...],
    image_size: tuple[int, int] | None,
    batch_size: int | None,
    device: str,
    seed: int,
    half: bool,
    calibration: options.CalibrationFlags,
) -> None:
    """Train a world model, then calibrate it on held-out episodes. After Ctrl-C, the same command resumes."""
    from offmap_models.checks.log_checks import warn_about
    from offmap_models.storage.model_folder import require_free
    from offmap_models.training import fitting, training
    from offmap_models.training.calibration import calibrate_source, require_catches
    from offmap_models.training.loop import Effort
    from offmap_models.training.spaces import infer_spaces

    require_free(out)
    known = {incident.identity for incident in calibration.incidents(logs)}
    episodes = [episode for episode in logs.find_in(logs.paths) if episode.identity not in known]
    spaces = infer_spaces(episodes, [key.strip() for listed in keys for key in listed.split(",")], image_size)
    warn_about(episodes, keys=list(spaces.observations))
    incidents = calibration.incidents(logs, spaces)
    trained_on, held_out = training.hold_out(episodes, calibration.budget, seed)
    training.check_readable(held_out, spaces)
    if problem := training.why_uncalibrated(len(episodes), held_out, calibration.budget):
        logger.warning("the model will be saved UNCALIBRATED: %s", problem)
    effort = Effort(minutes or (None if updates else _DEFAULT_MINUTES), updates)
    preset = replace(PRESETS[arch], batch=batch_size or PRESETS[arch].batch)
    with training.workshop(out) as folder:
        model = fitting.train(trained_on, spaces, preset, effort, folder, device=device, seed=seed, half=half)
        click.echo(
            "trained on {episodes} episodes: {updates} updates in {seconds} s".format(**model.description.origin)
        )
        if problem:
            model.save(out, {})
            click.echo(f"wrote {out}, uncalibrated: it halts nobody until `offmap calibrate` has run")
            return
        with training.weights_kept(model, out):
            fitted = calibrate_source(model, held_out, calibration.budget)
            require_catches(model, {"model": fitted}, incidents)
        calibration.report(model.save(out, {"model": fitted}))
    click.echo(f"wrote {out}")
