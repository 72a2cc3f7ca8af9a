"""Converting other frameworks' checkpoints. Each framework's module maps its names onto `worlds.dreamer`."""

import logging
from pathlib import Path
from typing import Any

from offmap.errors import InputError
from offmap.spaces import Spaces
from offmap_models.importers import danijar, nm512, sheeprl
from offmap_models.importers.checkpoints import find_beside, find_checkpoint, read_checkpoint
from offmap_models.importers.conversion import Conversion
from offmap_models.importers.settings import Flags, Settings
from offmap_models.importers.weights import Unsupported
from offmap_models.loading.conformance import NonConformant, check_essentials
from offmap_models.storage.model_folder import Model, create_model, require_free

logger = logging.getLogger(__name__)


def import_run(run: Path, out: Path, flags: Flags) -> Model:
    """Writes an uncalibrated model, or nothing."""
    require_free(out)
    path = find_checkpoint(run)
    checkpoint = read_checkpoint(path)
    try:
        conversion, spaces = _convert(path, checkpoint, flags)
        world = conversion.assemble(spaces)
        check_essentials(world)
    except (NonConformant, ValueError, RuntimeError, LookupError, ArithmeticError) as error:
        if isinstance(error, InputError) and not isinstance(error, NonConformant):
            raise
        cause = " ".join(str(error.__cause__ or error).split())
        raise Unsupported(f"the layers in {path} do not fit each other or the settings ({cause:.200})") from error
    for warning in conversion.warnings:
        logger.warning(warning)
    origin = {"framework": conversion.framework, "checkpoint": path.name}
    return create_model(out, world, "dreamer", world.config.model_dump(mode="json"), origin=origin)


def _convert(path: Path, checkpoint: dict[Any, Any], flags: Flags) -> tuple[Conversion, Spaces]:
    if "agent_state_dict" in checkpoint:
        file = flags.config or find_beside(path, "settings.json", 1)
        convert, settings = nm512.convert, Settings(flags.settings, file, nm512.DEFAULTS if flags.defaults else None)
    elif "world_model" in checkpoint:
        convert, settings = sheeprl.convert, Settings(flags.settings, _config(path, flags, 2))
    elif isinstance(checkpoint.get("params"), dict):
        convert, settings = danijar.convert, Settings(flags.settings, _config(path, flags, 3))
    else:
        raise Unsupported(
            f"{path} holds no Dreamer of sheeprl, NM512/dreamerv3-torch or danijar/dreamerv3; "
            "any other model plugs in as module:factory"
        )
    converted = convert(checkpoint, settings, flags)
    settings.refuse_unused()
    return converted


def _config(checkpoint: Path, flags: Flags, levels_up: int) -> Path:
    if config := flags.config or find_beside(checkpoint, "config.yaml", levels_up):
        return config
    raise InputError(f"the run's config.yaml is neither beside nor above {checkpoint}: name it with --config FILE")
