"""Downloading halts' evidence. No file that is already there is replaced."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from offmap.commands.remote import NotFound, Remote
from offmap.errors import InputError
from offmap.files import write_atomically
from offmap.protocol.halt import Outcome

log = logging.getLogger("offmap")


def halt_path(halt_id: str) -> str:
    return f"/v1/halts/{_escaped(halt_id)}"


def save_evidence(remote: Remote, halt_id: str, out: Path | None = None) -> Path:
    """`out` is a file or a folder."""
    if out is None or out.is_dir():
        out = (out or Path()) / f"halt-{_escaped(halt_id)}.npz"
    data = remote.call("GET", f"{halt_path(halt_id)}/evidence").content
    if not (out.exists() or out.is_symlink()):
        write_atomically(out, data, mode=0o600)
    elif not (out.is_file() and out.stat().st_size == len(data) and out.read_bytes() == data):
        raise InputError(f"{out} already exists: delete it, or choose another --out")
    return out


def download_evidence(remote: Remote, outcome: Outcome, folder: Path, model: str | None = None) -> dict[Path, Any]:
    """Saves the evidence of every novelty halt with this outcome. Gives each file's halt, as the service lists it."""
    folder.mkdir(parents=True, exist_ok=True)
    saved, missing = {}, 0
    for halt in _novelty_halts(remote, outcome, model):
        try:
            saved[save_evidence(remote, halt["id"], folder)] = halt
        except NotFound:
            missing += 1
    if missing:
        log.warning("%d halts marked %s have no evidence, or no longer", missing, outcome)
    return saved


def _novelty_halts(remote: Remote, outcome: Outcome, model: str | None) -> Iterator[dict[str, Any]]:
    query = {"active": "false", "outcome": outcome, "cause": "novelty"} | ({"model": model} if model else {})
    while True:
        page = remote.call("GET", "/v1/halts/search", params=query).json()
        yield from page["halts"]
        if page["next"] is None:
            return
        query["cursor"] = page["next"]


def _escaped(halt_id: str) -> str:
    return quote(halt_id, safe="", errors="replace")
