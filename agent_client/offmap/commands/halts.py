"""`offmap halts`."""

import json
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote

import click

from offmap.commands.remote import Command, Remote, as_json, clock, plain, remote_command, show, signed
from offmap.errors import InputError
from offmap.files import write_atomically
from offmap.protocol.halt import FLEET, Cause

_CLEARED_AT_ONCE = 1000


def _filters(command: Command) -> Command:
    for option in (
        click.option("--label", multiple=True, metavar="NAME=VALUE", help="Only halts with this label."),
        click.option("--model", help="Only this model's halts."),
        click.option("--cause", type=click.Choice(get_args(Cause)), help="Only halts with this cause."),
        click.option("--agent", help="Only this agent's halts."),
    ):
        command = option(command)
    return command


def _given(filters: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in filters.items() if value not in (None, ())}


@click.group()
def halts() -> None:
    """List, raise and clear the halts of a running service."""


@halts.command("list")
@click.option("--all", "cleared_too", is_flag=True, help="Include cleared halts.")
@_filters
@click.option("--group-by", multiple=True, metavar="cause|model|agent|label:NAME", help="Count them by this.")
@as_json
@remote_command
def list_halts(remote: Remote, cleared_too: bool, group_by: tuple[str, ...], as_json: bool, **filters: Any) -> None:
    """Show the halts in force, newest first."""
    query = _given(filters | {"active": None if cleared_too else True})
    nothing = "no halts" if cleared_too else "no active halts"
    if group_by:
        groups = remote.call("GET", "/v1/halts/groups", params=query | {"by": group_by}).json()
        counts = ([*(group["key"][by] for by in group_by), group["count"]] for group in groups)
        show(groups, as_json, nothing, [*group_by, "halts"], counts)
    else:
        found = remote.call("GET", "/v1/halts", params=query).json()
        show(found, as_json, nothing, ["id", "agent", "since", "cause", "state", "reason"], map(_row, found))


def _row(halt: dict[str, Any]) -> list[object]:
    state = "cleared" if not halt["active"] else "stopped" if halt["confirmed"] else "UNCONFIRMED"
    return [halt["id"], halt["agent"], clock(halt["time"]), halt["cause"], state, halt["reason"]]


@halts.command("raise")
@click.argument("agent", required=False)
@click.option("--fleet", is_flag=True, help="Halt every agent, also those that connect later.")
@signed
@as_json
@remote_command
def raise_halt(remote: Remote, agent: str | None, fleet: bool, as_json: bool, **signature: str) -> None:
    """Halt AGENT, or the whole fleet."""
    if fleet == (agent is not None):
        raise InputError("name one AGENT, or pass --fleet")
    response = remote.call("POST", "/v1/halts", json={"agent": FLEET if fleet else agent, **signature})
    halt = response.json()
    whom = "the fleet" if halt["agent"] == FLEET else halt["agent"]
    click.echo(json.dumps(halt) if as_json else plain(f"halt {halt['id']} stops {whom}"))
    if response.status_code == 202:
        click.echo("offmap: the store is down, so only the replica that answered has this halt so far", err=True)
    if halt["agent"] != FLEET and halt["model"] is None:
        click.echo(plain(f"offmap: no agent {halt['agent']} is on the replica that answered: check the id"), err=True)


@halts.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--all", "everything", is_flag=True, help="Clear every halt now in force.")
@_filters
@click.option("--outcome", type=click.Choice(["real", "false"]), help="Whether the world had really changed.")
@signed
@remote_command
def clear(
    remote: Remote, ids: tuple[str, ...], everything: bool, outcome: str | None, by: str, reason: str, **filters: Any
) -> None:
    """Permit halted agents to restart. Give the halts' ids, or filters for those now in force."""
    if bool(ids) == bool(everything or _given(filters)):
        raise InputError("name the halts to clear: either by id, or with --all, --agent, --cause, --model or --label")
    if not ids:
        found = remote.call("GET", "/v1/halts", params=_given(filters) | {"active": True}).json()
        ids = tuple(halt["id"] for halt in found)
    if not ids:
        click.echo("no active halt matches")
    for start in range(0, len(ids), _CLEARED_AT_ONCE):
        body = {"ids": ids[start : start + _CLEARED_AT_ONCE], "by": by, "reason": reason, "outcome": outcome}
        for halt in remote.call("POST", "/v1/halts/clear", json=body).json():
            click.echo(plain(f"halt {halt['id']} of {halt['agent']} is cleared"))


@halts.command()
@click.argument("halt_id", metavar="ID")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="[default: halt-ID.npz]")
@remote_command
def evidence(remote: Remote, halt_id: str, out: Path | None) -> None:
    """Download the steps that led to a halt. `offmap replay` reads the file."""
    safe_id = quote(halt_id, safe="", errors="replace")
    out = out or Path(f"halt-{safe_id}.npz")
    write_atomically(out, remote.call("GET", f"/v1/halts/{safe_id}/evidence").content)
    click.echo(f"wrote {out}")


@halts.command()
@click.option("--agent", help="Set it for this agent.")
@click.option("--model", help="Set it for all agents of this model.")
@click.option("--minutes", type=click.FloatRange(0, 30 * 24 * 60), default=60, help="For how long.")
@click.option("--end", is_flag=True, help="End it now.")
@signed
@remote_command
def shadow(remote: Remote, agent: str | None, model: str | None, minutes: float, end: bool, **signature: str) -> None:
    """Report novelty without halting for it, for a time. Halts that stand are not lifted."""
    if (agent is None) == (model is None):
        raise InputError("pass either --agent or --model")
    if minutes != minutes:
        raise InputError("--minutes must be a number")
    scope, name = ("agent", agent) if model is None else ("model", model)
    body = {"scope": scope, "name": name, "seconds": 0 if end else 60 * minutes, **signature}
    until = remote.call("POST", "/v1/shadows", json=body).json()["until"]
    click.echo(plain(f"{scope} {name} " + ("is out of shadow mode" if end else f"is in shadow until {clock(until)}")))


@halts.command()
@as_json
@remote_command
def shadows(remote: Remote, as_json: bool) -> None:
    """Show where operators have set shadow mode."""
    found = remote.call("GET", "/v1/shadows").json()
    rows = ([each["scope"], each["name"], clock(each["until"]), each["by"], each["reason"]] for each in found)
    show(found, as_json, "no shadow mode is set", ["scope", "name", "until", "by", "reason"], rows)


@halts.command()
@click.option("--limit", type=click.IntRange(1, 10_000), default=50, help="How many events.")
@as_json
@remote_command
def audit(remote: Remote, limit: int, as_json: bool) -> None:
    """Show who did what and why, newest first."""
    events = remote.call("GET", "/v1/audit", params={"limit": limit}).json()
    rows = ([clock(each["time"]), each["kind"], _subject(each), each["by"], each["reason"]] for each in events)
    show(events, as_json, "no events", ["time", "event", "of", "by", "reason"], rows)


def _subject(event: dict[str, Any]) -> str:
    if halt := event["halt"]:
        return f"{halt['id']} ({halt['agent']})"
    if shadow := event["shadow"]:
        return f"{shadow['scope']} {shadow['name']} until {clock(shadow['until'])}"
    swap = event["swap"]
    return f"{swap['name']} to {[swap['name'], *swap['history']][-1]}"
