"""`offmap models`."""

from collections.abc import Iterator
from typing import Any

import click

from offmap.commands.remote import Remote, as_json, escaped, plain, remote_command, show, signed
from offmap.errors import InputError

# The service may have to export the new model's graph first.
_LOAD_SECONDS = 600


@click.group()
def models() -> None:
    """List, swap and roll back the models of a running service."""


@models.command("list")
@as_json
@remote_command
def list_models(remote: Remote, as_json: bool) -> None:
    """Show what is served under each name.

    Also how much data backs its budget, and how it has done.
    """
    served, records = remote.call("GET", "/v1/models").json(), {}
    try:
        records = {each["model"]: each for each in remote.call("GET", "/v1/false-halts").json()}
    except InputError as error:  # The agent token may list the models, and so may anybody while the store is down.
        click.echo(f"offmap: what was measured is left out: {error}", err=True)
    served = [model | {"record": records.get(model["name"])} for model in served]
    show(served, as_json, "no models", ["name", "model", "digest", "rule", "agents", "note"], map(_row, served))
    for model in () if as_json else served:
        if model["record"]:
            click.echo("\n  ".join(map(plain, [f"{model['name']}:", *_record(model, model["record"])])))


def _row(model: dict[str, Any]) -> list[object]:
    note = model["warning"] or model["budget"]
    return [model["name"], model["model"], model["digest"][:12], model["rule"], model["agents"], note]


def _record(model: dict[str, Any], record: dict[str, Any]) -> Iterator[str]:
    if record["weak"]:
        yield "WEAK: it caught less than half of the faults that its drill staged"
    if record["backed"]:
        yield f"its budget rests on {record['backed']}"
    over = ", which is OVER ITS BUDGET" if record["over_budget"] else ""
    yield f"live: {record['measured']}{over}; {record['real_halts']} real, {record['unmarked_halts']} not marked"
    if record["shadow_hours"]:
        counts = "{false} false would-be halts; {real} real, {none} not marked".format(**record["would_halts"])
        yield f"in shadow for {record['shadow_hours']:,.2f} hours: {counts}"
    if record["success_rate"] is not None:
        yield f"{record['success_rate']:.0%} of {record['attempts']:,} attempts neither failed nor were halted"
    if model["own_limits"]:
        yield f"agents with limits of their own: {', '.join(model['own_limits'])}"


@models.command()
@click.argument("name")
@click.argument("model")
@click.option("--accept-loss", is_flag=True, help="Swap even if MODEL catches less, and say what is lost.")
@signed
@remote_command
def swap(remote: Remote, name: str, **body: str | bool) -> None:
    """Serve MODEL under NAME, with agents connected. MODEL is a folder's name in the service's model folder.

    MODEL is refused if it is for another rate, catches fewer staged faults, or misses a halt that was marked real.
    """
    swapped = remote.call("PUT", f"/v1/models/{escaped(name)}", _LOAD_SECONDS, json=body).json()
    for loss in swapped["accepted"]:
        click.echo(plain(f"accepted: {loss}"))
    _report(swapped)


@models.command()
@click.argument("name")
@signed
@remote_command
def rollback(remote: Remote, name: str, **body: str) -> None:
    """Undo the latest swap of NAME."""
    _report(remote.call("POST", f"/v1/models/{escaped(name)}/rollback", _LOAD_SECONDS, json=body).json())


def _report(model: dict[str, Any]) -> None:
    click.echo(plain(f"{model['name']} is now served by {model['model']} ({model['digest'][:12]})"))
