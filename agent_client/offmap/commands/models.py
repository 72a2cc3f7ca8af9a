"""`offmap models`."""

from typing import Any
from urllib.parse import quote

import click

from offmap.commands.remote import Remote, as_json, plain, remote_command, show, signed

# The service may have to export the new model's graph first.
_LOAD_SECONDS = 600


@click.group()
def models() -> None:
    """List, swap and roll back the models of a running service."""


@models.command("list")
@as_json
@remote_command
def list_models(remote: Remote, as_json: bool) -> None:
    """Show what is served under each name."""
    served = remote.call("GET", "/v1/models").json()
    show(served, as_json, "no models", ["name", "model", "digest", "rule", "agents", "note"], map(_row, served))


def _row(model: dict[str, Any]) -> list[object]:
    note = model["warning"] or model["budget"]
    return [model["name"], model["model"], model["digest"][:12], model["rule"], model["agents"], note]


@models.command()
@click.argument("name")
@click.argument("model")
@click.option("--accept-loss", is_flag=True, help="Swap even if MODEL misses halts that were marked real.")
@signed
@remote_command
def swap(remote: Remote, name: str, **body: str | bool) -> None:
    """Serve MODEL under NAME, with agents connected. MODEL is a folder's name in the service's model folder.

    The stored halts that were marked real are replayed first, and MODEL is refused if it misses one.
    """
    _report(remote.call("PUT", _path(name), _LOAD_SECONDS, json=body).json())


@models.command()
@click.argument("name")
@signed
@remote_command
def rollback(remote: Remote, name: str, **body: str) -> None:
    """Undo the latest swap of NAME."""
    _report(remote.call("POST", f"{_path(name)}/rollback", _LOAD_SECONDS, json=body).json())


def _path(name: str) -> str:
    return f"/v1/models/{quote(name, safe='', errors='replace')}"


def _report(model: dict[str, Any]) -> None:
    click.echo(plain(f"{model['name']} is now served by {model['model']} ({model['digest'][:12]})"))
