"""`offmap halts`."""

import json
import time
from pathlib import Path
from typing import Any, get_args

import click

from offmap.commands.evidence import halt_path, save_evidence, search, with_evidence
from offmap.commands.remote import Command, Remote, as_json, clock, escaped, login, plain, remote_command, show, signed
from offmap.errors import InputError, OffmapError
from offmap.protocol.halt import FLEET, HOLDING, Cause, Kind, Outcome

_CLEARED_AT_ONCE = 1000
_LIST_SECONDS = 60
_NAMED = 20
_CONFIRM_SECONDS = 1.0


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
    """List, raise, clear and mark the halts of a running service."""


@halts.command("list")
@click.option("--all", "cleared_too", is_flag=True, help="Include cleared halts.")
@_filters
@click.option(
    "--kind",
    type=click.Choice([kind.replace("_", "-") for kind in get_args(Kind)]),
    multiple=True,
    help="Only this kind.  [default: halt and take-over]",
)
@click.option("--outcome", type=click.Choice(["real", "false", "none"]), help="Only those that were so marked.")
@click.option("--search", "q", metavar="WORDS", help="Only those with these words in their id, names, reasons or time.")
@click.option("--limit", type=click.IntRange(min=1), default=1000, help="How many cleared halts, at most.")
@click.option("--group-by", multiple=True, metavar="cause|model|agent|finding|label:NAME", help="Count them by this.")
@as_json
@remote_command
def list_halts(remote: Remote, cleared_too: bool, group_by: tuple[str, ...], as_json: bool, **filters: Any) -> None:
    """Show the halts in force, newest first. With --kind, show failed attempts or shadow mode's would-be halts."""
    kinds = tuple(kind.replace("-", "_") for kind in filters["kind"])
    reports = any(kind not in HOLDING for kind in kinds)
    cleared_too = cleared_too or reports or filters["outcome"] is not None
    offset = time.localtime().tm_gmtoff // 60
    query = _given(filters | {"active": None if cleared_too else True, "kind": kinds, "utc_offset": offset})
    nothing = "no reports" if reports else "no halts" if cleared_too else "no active halts"
    if group_by:
        groups = remote.call("GET", "/v1/halts/groups", params=query | {"by": group_by}).json()
        counts = ([*(group["key"][by] for by in group_by), group["count"]] for group in groups)
        show(groups, as_json, nothing, [*group_by, "halts"], counts)
        return
    found = remote.call("GET", "/v1/halts", _LIST_SECONDS, params=query).json()
    show(found, as_json, nothing, ["id", "agent", "since", "cause", "finding", "state", "reason"], map(_row, found))
    for halt in () if as_json else found:
        if halt["agent"] == FLEET and halt["unconfirmed"]:
            click.echo(plain(f"not confirmed for halt {halt['id']}: {_some(halt['unconfirmed'])}"))
    if sum(not halt["active"] for halt in found) == filters["limit"]:
        what = "reports" if reports else "cleared halts"
        click.echo(f"offmap: these are the last {filters['limit']} {what}; --limit shows more", err=True)


def _row(halt: dict[str, Any]) -> list[object]:
    found = halt["finding"]
    finding = found and " ".join(filter(None, (found["kind"], found["feature"] or found["key"])))
    return [halt["id"], halt["agent"], clock(halt["time"]), halt["cause"], finding, _state(halt), halt["reason"]]


def _state(halt: dict[str, Any]) -> str:
    marked = f" ({halt['outcome']})" if halt["outcome"] else ""
    if halt["kind"] not in HOLDING:
        return f"{halt['kind'].replace('_', '-')}{marked}"
    if not halt["active"]:
        return f"cleared by {halt['cleared_by']}{marked}"
    if halt["dismissed"] and not halt["unconfirmed"] and (halt["agent"] == FLEET or not halt["confirmed"]):
        dismissed = _some([f"{each['agent']} dismissed by {each['by']}" for each in halt["dismissed"]])
        return f"stopped, except {dismissed}" if halt["stopped"] else dismissed
    if not halt["confirmed"]:
        return "UNCONFIRMED" + {"lost": " (lost)", "absent": " (not connected)"}.get(halt["presence"], "")
    if halt["kind"] == "take_over":
        return f"taken over by {halt['by']}"
    return "policy stopped" if any(other["kind"] == "take_over" for other in halt["held_by"]) else "stopped"


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


@halts.command("raise")
@click.argument("agent", required=False)
@click.option("--fleet", is_flag=True, help="Halt every agent, also those that connect later.")
@signed
@as_json
@remote_command
def raise_halt(remote: Remote, agent: str | None, fleet: bool, as_json: bool, **signature: str) -> None:
    """Halt AGENT, or the whole fleet. It fails if the halt may not have reached them."""
    if fleet == (agent is not None):
        raise InputError("name one AGENT, or pass --fleet")
    response = remote.call("POST", "/v1/halts", json={"agent": FLEET if fleet else agent, **signature})
    halt = response.json()
    whom = "the fleet" if halt["agent"] == FLEET else agent
    if as_json:
        click.echo(json.dumps(halt))
    if not halt["reached"]:
        raise OffmapError(
            plain(
                f"halt {halt['id']} MAY NOT HAVE STOPPED {whom}: the store is down, so only the replica that answered "
                "has it. Use the hardware stop, or run this again with each other replica's --url"
            )
        )
    if halt["presence"] in ("lost", "absent"):
        said = f"halt {halt['id']} has stopped nothing: it holds {agent} only once that connects"
    else:
        said = f"halt {halt['id']} stops {whom}"
    if earlier := [other for other in halt["held_by"] if other["agent"] == halt["agent"]]:
        first = earlier[0]
        said += f". {whom} was halted already, by {first['by']} ({first['reason']}); each halt must be cleared"
    if not as_json:
        click.echo(plain(said))
    if response.status_code == 202:
        click.echo("offmap: the store is down, so only the replica that answered has this halt so far", err=True)
    elif halt["presence"] in (None, "connected") and (moving := _unconfirmed(remote, halt)):
        click.echo(plain(f"offmap: not confirmed yet, and may still be moving: {_some(moving)}"), err=True)
    if halt["presence"] == "lost":
        click.echo(plain(f"offmap: agent {agent} is lost and may still be moving: stop it by hand"), err=True)
    if halt["presence"] == "absent":
        hint = f" (did you mean {' or '.join(halt['similar'])}?)" if halt["similar"] else ""
        click.echo(plain(f"offmap: no agent {agent} is connected: check the id{hint}"), err=True)


def _unconfirmed(remote: Remote, halt: dict[str, Any]) -> list[str]:
    """A replica that is cut off from the store never hears of the halt, and only its agents' silence shows that."""
    deadline = time.monotonic() + _CONFIRM_SECONDS
    while halt["unconfirmed"] and time.monotonic() < deadline:
        time.sleep(0.05)
        halt = remote.call("GET", halt_path(halt["id"])).json()
    return list(halt["unconfirmed"])


@halts.command("take-over")
@click.argument("agent")
@signed
@remote_command
def take_over(remote: Remote, agent: str, **signature: str) -> None:
    """Give AGENT to a person. Teleoperation then passes and is recorded, and the policy stays refused."""
    halt = remote.call("POST", f"/v1/agents/{escaped(agent)}/take-over", json=signature).json()
    click.echo(plain(f"{halt['by']} has taken over {agent}; to end that, clear halt {halt['id']}"))


@halts.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--all", "everything", is_flag=True, help="Clear the halts in force, but not other operators'.")
@_filters
@click.option("--outcome", type=click.Choice(["real", "false"]), help="Whether the world had really changed.")
@signed
@remote_command
def clear(
    remote: Remote, ids: tuple[str, ...], everything: bool, outcome: str | None, by: str, reason: str, **filters: Any
) -> None:
    """Permit halted agents to restart. Give the halts' ids, or filters for those now in force.

    Filters leave other operators' halts standing, unless one of them is --cause operator.
    """
    if bool(ids) == bool(everything or _given(filters)):
        raise InputError("name the halts to clear: either by id, or with --all, --agent, --cause, --model or --label")
    ids = ids or _matching(remote, by, filters)
    for start in range(0, len(ids), _CLEARED_AT_ONCE):
        body = {"ids": ids[start : start + _CLEARED_AT_ONCE], "by": by, "reason": reason, "outcome": outcome}
        for halt in remote.call("POST", "/v1/halts/clear", json=body).json():
            click.echo(plain(_cleared(halt, by, outcome)))


def _matching(remote: Remote, by: str, filters: dict[str, Any]) -> tuple[str, ...]:
    ids = []
    found = remote.call("GET", "/v1/halts", _LIST_SECONDS, params=_given(filters) | {"active": True}).json()
    for halt in found:
        if halt["cause"] == "operator" and halt["by"] != by and filters["cause"] != "operator":
            whose = f"halt {halt['id']} of {halt['agent']} stands, because {halt['by']} ordered it ({halt['reason']})"
            click.echo(plain(f"{whose}: clear it by its id, or with --cause operator"))
        else:
            ids.append(halt["id"])
    if not found:
        click.echo("no active halt matches")
    return tuple(ids)


def _cleared(halt: dict[str, Any], by: str, outcome: str | None) -> str:
    state = "is cleared" if halt["cleared_by"] == by else f"was already cleared by {halt['cleared_by']}"
    said = f"halt {halt['id']} of {halt['agent']} {state}"
    if halt["cause"] == "operator" and (halt["by"] != by or outcome not in (None, halt["outcome"])):
        unmarked = ", so it is not marked" if outcome and not halt["outcome"] else ""
        said += f" ({halt['by']} ordered it{unmarked}: {halt['reason']})"
    if not halt["held_by"]:
        return said
    other, more = halt["held_by"][0], halt["held_by_count"] - 1
    whom = "the fleet" if other["agent"] == FLEET else other["agent"]
    said += f", but halt {other['id']} ({other['reason']}) still holds {whom}"
    return f"{said}, and {more} more stand" if more else said


@halts.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.argument("outcome", type=click.Choice(["real", "false", "none"]))
@signed
@remote_command
def mark(remote: Remote, ids: tuple[str, ...], outcome: str, **signature: str) -> None:
    """Mark halts or failures as real or false.

    A halt must be a cleared or a would-be one. Earlier marks stay on record.
    """
    body = {"ids": ids, "outcome": None if outcome == "none" else outcome, **signature}
    for halt in remote.call("POST", "/v1/halts/outcome", _LIST_SECONDS, json=body).json():
        click.echo(plain(f"{halt['kind'].replace('_', '-')} {halt['id']} of {halt['agent']} is marked {outcome}"))


@halts.command()
@click.argument("halt_id", metavar="ID")
@click.option("--out", type=click.Path(path_type=Path), help="[default: halt-ID.npz]")
@remote_command
def evidence(remote: Remote, halt_id: str, out: Path | None) -> None:
    """Download the steps that led to a halt. `offmap replay` reads the file."""
    click.echo(plain(f"wrote {save_evidence(remote, halt_id, out)}"))


@halts.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--outcome", type=click.Choice(["real", "false"]), required=True, help="How they were marked.")
@click.option("--model", help="Only this model's halts.")
@remote_command
def download(remote: Remote, folder: Path, outcome: Outcome, model: str | None) -> None:
    """Download the evidence of all halts with one outcome."""
    folder.mkdir(parents=True, exist_ok=True)
    found = search(remote, active="false", outcome=outcome, model=model, kind=["halt", "would_halt"])
    alarms = (each for each in found if each["cause"] in ("novelty", "task"))
    saved = dict(with_evidence(remote, alarms, folder))
    click.echo(plain(f"{folder} has the evidence of {len(saved)} halts"))


@halts.command()
@click.option("--dismiss", "agents", multiple=True, metavar="AGENT", help="Take it off the list; may be repeated.")
@click.option("--by", default=login, show_default="your login", help="Your name.")
@click.option("--reason", help="With --dismiss: why, for the audit trail.")
@as_json
@remote_command
def lost(remote: Remote, agents: tuple[str, ...], by: str, reason: str | None, as_json: bool) -> None:
    """Show the agents that left without closing. A fleet halt is unconfirmed until they are dismissed."""
    if agents and not reason:
        raise InputError("--dismiss needs --reason")
    if agents:
        body = {"agents": agents, "by": by, "reason": reason}
        if others := set(agents) - set(remote.call("POST", "/v1/agents/dismiss", json=body).json()["dismissed"]):
            raise InputError(plain(f"not lost, so not dismissed: {_some(sorted(others))}"))
    found = [agent for agent in remote.call("GET", "/v1/agents").json() if agent["status"] == "lost"]
    rows = ([each["id"], each["model"], clock(each["last_seen"]), each["halt_id"]] for each in found)
    show(found, as_json, "no agent is lost", ["agent", "model", "last seen", "halt"], rows)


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
    """Show where operators or agents have set shadow mode."""
    found = remote.call("GET", "/v1/shadows").json()
    rows = ([each["scope"], each["name"], _until(each), each["by"], each["reason"]] for each in found)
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


def _until(shadow: dict[str, Any]) -> str:
    return "it leaves" if shadow["until"] is None else clock(shadow["until"])


def _subject(event: dict[str, Any]) -> str:
    if halt := event["halt"]:
        kind = "" if halt["kind"] == "halt" else f"{halt['kind'].replace('_', '-')} "
        return f"{kind}{halt['id']} ({event['agent'] or halt['agent']})"
    if shadow := event["shadow"]:
        return f"{shadow['scope']} {shadow['name']} until {_until(shadow)}"
    if swap := event["swap"]:
        return f"{swap['name']} to {[swap['name'], *swap['history']][-1]}"
    return f"agent {event['agent']}"
