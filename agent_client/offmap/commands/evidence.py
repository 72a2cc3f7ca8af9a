"""Downloading halts' evidence. No file that is already there is replaced."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from offmap.commands.remote import NotFound, Remote, escaped, plain
from offmap.errors import InputError
from offmap.files import write_atomically

log = logging.getLogger("offmap")


def halt_path(halt_id: str) -> str:
    return f"/v1/halts/{escaped(halt_id)}"


def save_evidence(remote: Remote, halt_id: str, out: Path | None = None) -> Path:
    """`out` is a file or a folder."""
    if out is None or out.is_dir():
        out = (out or Path()) / f"halt-{escaped(halt_id)}.npz"
    data = remote.call("GET", f"{halt_path(halt_id)}/evidence").content
    if not (out.exists() or out.is_symlink()):
        write_atomically(out, data, mode=0o600)
    elif not (out.is_file() and out.stat().st_size == len(data) and out.read_bytes() == data):
        raise InputError(f"{out} already exists: delete it, or choose another --out")
    return out


def with_evidence(remote: Remote, records: Iterable[Any], folder: Path) -> Iterator[tuple[Path, Any]]:
    """Saves the evidence of each record in turn, and gives the file with the record."""
    missing = 0
    for record in records:
        try:
            yield save_evidence(remote, record["id"], folder), record
        except NotFound:
            missing += 1
    if missing:
        log.warning("%d halts have no evidence; it was never uploaded, or was deleted", missing)


def search(remote: Remote, **filters: Any) -> Iterator[dict[str, Any]]:
    """Every record that matches the filters which are not None, newest first."""
    query = {name: value for name, value in filters.items() if value is not None}
    while True:
        page = remote.call("GET", "/v1/halts/search", params=query).json()
        yield from page["halts"]
        if page["next"] is None:
            return
        query["cursor"] = page["next"]


def served_name(remote: Remote, model: str, stated: str | None) -> str:
    """The name under which the service has this model. After a swap, that is not its folder's."""
    served = remote.call("GET", "/v1/models").json()
    names = [each["name"] for each in served]
    found = (
        [stated or model] if stated or model in names else [each["name"] for each in served if each["model"] == model]
    )
    if len(found) != 1 or found[0] not in names:
        raise InputError(plain(f"the service has {', '.join(names)}: say which {model} is, with --served-as"))
    return str(found[0])
