"""Opens a model by the name that a user gives."""

import re
from pathlib import Path

from offmap_models.storage.model_folder import Model, open_folder

_PLUGIN_REFERENCE = re.compile(r"([\w.]+:[\w.]+)(?:@(.+))?")


def open_model(name_or_folder: str | Path) -> Model:
    """A folder, a shipped name or, as a `str` only, `module:factory[@FOLDER]`, which runs that code."""
    named = _PLUGIN_REFERENCE.fullmatch(name_or_folder) if isinstance(name_or_folder, str) else None
    # A folder of that name comes first.
    if named and not Path(name_or_folder).exists():
        from offmap_models.loading.plugins import open_plugin

        return open_plugin(named[1], Path(named[2]).expanduser() if named[2] else None)
    return open_folder(name_or_folder)
