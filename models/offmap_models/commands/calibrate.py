from pathlib import Path

import click

from offmap_models.commands import log_options, options


@click.command()
@click.argument("model_name", metavar="MODEL")
@options.out_option
@options.calibration_options
@options.scoring_device_option
@log_options.episodes
def calibrate(
    model_name: str, logs: log_options.Logs, out: Path, calibration: options.CalibrationFlags, device: str
) -> None:
    """Fit the halting rule to good episodes. --out may be MODEL's own folder."""
    from offmap_models.loading.open_model import open_model
    from offmap_models.pipeline import calibrating

    model = open_model(model_name)
    settings = calibration.settings(logs.as_read_for(model), model.spaces, device=device)
    result = calibrating.calibrate(model, logs.find_to_fit(model), out, settings)
    click.echo("\n".join(result.lines(settings.hz, calibration.agents)))
