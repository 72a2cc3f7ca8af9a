"""New limits for a model that exists."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from offmap.errors import InputError
from offmap.protocol.messages import Source
from offmap_models.adaptation.gate import drill_changes
from offmap_models.drills.faults import commands as command_faults
from offmap_models.drills.task_drill import drill_task
from offmap_models.logs.episode import Episode, stored_layout
from offmap_models.pipeline.candidates import Candidate
from offmap_models.pipeline.episodes import given, odd_episodes
from offmap_models.pipeline.result import Result
from offmap_models.pipeline.settings import Settings
from offmap_models.storage.calibration_file import Calibration
from offmap_models.storage.model_folder import Model, require_free
from offmap_models.training.calibration import calibrate_sources, require_catches


def calibrate(model: Model, episodes: Sequence[Episode], out: Path, settings: Settings) -> Result:
    """Keeps the model's budget unless another is asked for. `out` may be the model's own folder."""
    if not model.lives_in(out):
        require_free(out)
    episodes, old, device = given(episodes, settings), model.calibrations.get("model"), settings.device
    budget, rate = settings.budget_for(model), settings.false_failure_rate
    made = calibrate_sources(model, episodes, budget, device, false_failure_rate=rate, rule=settings.rule)
    candidate = Candidate.of(model, made["model"], settings.seed)
    others = {**model.calibrations, **{source: each.calibration for source, each in made.items()}}
    return finish(candidate, episodes, out, settings, drill_changes(old, candidate.made.calibration), others, device)


def finish(
    candidate: Candidate,
    episodes: Sequence[Episode],
    out: Path,
    settings: Settings,
    notes: list[str],
    others: Mapping[Source, Calibration],
    device: str = "cpu",
) -> Result:
    """Saves the candidate, if it is worth serving. `others` are its calibrations for other sources of h."""
    model, calibration = candidate.model, candidate.made.calibration
    odd = odd_episodes(candidate.made, model.spaces.rate, settings)
    # Beside a simulator's pictures only faults of the commands can be staged, and those say too little.
    if calibration.caught == 0 and calibration.drill.keys() - command_faults.FAULTS.keys():
        raise InputError(
            "this calibration catches none of the staged faults, so it would protect nothing: "
            "record more episodes, or allow more false halts"
        )
    columns = calibration.columns | stored_layout(episodes)
    calibrations = {**others, "model": replace(calibration, columns=columns)}
    require_catches(model, calibrations, settings.must_catch, device)
    model = model.save(out, calibrations)
    return Result(model, candidate.drill, drill_task(model, episodes, settings.seed), odd, notes)
