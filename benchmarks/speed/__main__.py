"""The speed benchmark: `python -m benchmarks.speed`. Run it on an otherwise idle Linux machine."""

import json
import os
import resource
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import psutil

from benchmarks.speed import scoring, services, subjects


def measure(size: str, scratch: Path, seconds: float) -> dict[str, Any]:
    model, small = subjects.model(size, scratch), size == "small"
    scorer, arithmetic = scoring.scorer(model, scratch, seconds / 2), scoring.arithmetic(model)
    replayed = 96 if small else 12
    replay = scoring.replay_rate(model, subjects.episodes(scratch / "long", 96)[:replayed])
    unread = scoring.rate_on_replayed_steps(model, scratch, replayed)
    served = {
        kind: services.closed_loop(kind, model, scratch, seconds) for kind in ("offmap", "empty", "plain", "litserve")
    }
    rate = {kind: figures["200"]["steps_per_s"] for kind, figures in served.items()}
    # The empty service already keeps the cores busy, so the arithmetic's time, spread over them, adds to its own.
    limit = 1 / (1 / rate["empty"] + arithmetic["core_us"] / 1e6 / psutil.cpu_count())
    allowed_ms = scorer["single_us"] / 1e3 + 2 * served["empty"]["1"]["p50_ms"]
    figures = {
        "scorer": scorer,
        "arithmetic": arithmetic,
        "closed_loop": served,
        "at_30_hz": services.fixed_rate(model, scratch, seconds, rate["offmap"]),
        "replay_steps_per_s": replay,
        "ratios": {
            "over_plain": rate["offmap"] / rate["plain"],
            "over_litserve": rate["offmap"] / rate["litserve"],
            "of_limits": rate["offmap"] / limit,
            "round_trip_of_scorer_plus_two_empty": served["offmap"]["1"]["p50_ms"] / allowed_ms,
            "replay_of_batched_scorer": replay * scorer["batched_us"] / 1e6,
            "replay_of_scorer_on_the_same_steps": replay / unread,
        },
    }
    if small:
        short = scoring.replay_rate(model, subjects.episodes(scratch / "replayed", 1000, "shortest-path"))
        figures["short_replay_over_plain"] = short * scorer["plain_us"] / 1e6
        figures["short_replay_of_batched_scorer"] = short * scorer["batched_us"] / 1e6
        figures["crowd"] = services.many_agents(model, scratch, seconds)
        figures["riqn_us"] = scoring.riqn_microseconds(scratch)
        figures["training_updates_per_s"] = scoring.training_rate(size, scratch, seconds)
    return figures


@click.command()
@click.option("--seconds", default=3.0, help="The length of one measurement.")
@click.option("--size", "sizes", multiple=True, default=["small", "paper"], type=click.Choice(["small", "paper"]))
@click.option("--out", type=click.Path(path_type=Path), default="benchmarks/results/speed.json")
def main(seconds: float, sizes: tuple[str, ...], out: Path) -> None:
    # 2,000 agents need more sockets than the usual soft limit.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    results: dict[str, Any] = {"cores": os.cpu_count(), "import_ms": services.import_milliseconds()}
    with TemporaryDirectory() as folder:
        for size in sizes:
            results[size] = measure(size, Path(folder), seconds)
            rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
            out.write_text(json.dumps(rounded, indent=2) + "\n")
    click.echo(out.read_text())


if __name__ == "__main__":
    main()
