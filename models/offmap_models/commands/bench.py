"""`offmap bench`: measure what the monitor catches."""

import os
from pathlib import Path

import click
import msgspec

from offmap.errors import InputError, OffmapError
from offmap_models.commands import options
from offmap_models.commands.bench_field import field
from offmap_models.commands.env_drill import EnvFlags, env_options
from offmap_models.detection.budget import DEFAULT_RATE, Budget, episodes_needed
from offmap_models.worlds.families import PRESETS

_DEFAULT_MINUTES = 5
_POLICY_HELP = "random, a shipped policy, or module:callable (observation -> action)."
_count = click.IntRange(1, 1_000_000)
_seed_option = click.option("--seed", type=click.IntRange(0, 2**32), default=0)


@click.group()
def bench() -> None:
    """Measure what the monitor catches, and how soon."""


bench.add_command(field)


@bench.command()
@click.argument("env_names", metavar="[ENV]...", nargs=-1)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="Work and results.")
@click.option("--arch", "archs", type=click.Choice(list(PRESETS)), multiple=True, default=["small"], help="Repeatable.")
@click.option("--model", help="Measure this model of one ENV, and train none. It is calibrated afresh.")
@click.option("--minutes", type=options.Positive(), help=f"Training time of each model.  [default: {_DEFAULT_MINUTES}]")
@click.option("--updates", type=click.IntRange(1), help="Train for this many updates, whatever the hardware.")
@click.option("--training-seeds", type=click.IntRange(1, 100), default=1, help="Models to train on the same episodes.")
@click.option("--baseline-updates", type=click.IntRange(0), default=500, help="For RIQN and PEDM. 0 skips baselines.")
@click.option("--training-episodes", type=_count, default=400, help="DoorKey's are short, so it plays 10x every count.")
@click.option("--calibration-episodes", type=_count, default=400)
@click.option("--nominal-episodes", type=_count, default=100, help="Fresh ones, to count false halts on.")
@click.option("--episodes", type=_count, default=40, help="For each novelty.")
@click.option("--false-halt-rate", type=options.Positive(), default=DEFAULT_RATE, metavar="A")
@click.option("--policy", help=f"{_POLICY_HELP}  [default: the task's own, or random]")
@click.option("--max-steps", type=click.IntRange(2), default=230, help="Episode length in your own environment.")
@click.option("--onset", type=click.IntRange(1), default=30, help="The step in which its faults begin.")
@click.option("--device", default="auto", help="Where to train and score. auto is CUDA where there is one.")
@click.option("--players", type=click.IntRange(1, 256), help="Processes that play episodes.  [default: one a core]")
@click.option("--trainers", type=click.IntRange(1, 64), default=1, help="Models to train at once.")
@_seed_option
def novelty(
    env_names: tuple[str, ...],
    out: Path,
    archs: tuple[str, ...],
    model: str | None,
    minutes: float | None,
    updates: int | None,
    training_seeds: int,
    baseline_updates: int,
    training_episodes: int,
    calibration_episodes: int,
    nominal_episodes: int,
    episodes: int,
    false_halt_rate: float,
    policy: str | None,
    max_steps: int,
    onset: int,
    device: str,
    players: int | None,
    trainers: int,
    seed: int,
) -> None:
    """Train, calibrate and compare every method on the same episodes. The same command resumes.

    ENV is a shipped task with its own novelties, by default all nine of Zollicoffer et al. 2025; or a gymnasium id or
    module:factory, which gets the generic faults.
    """
    from offmap_models.lab.benchmark.playing import Counts
    from offmap_models.lab.benchmark.report import write_report
    from offmap_models.lab.benchmark.run import Plan, run
    from offmap_models.lab.benchmark.suites import PAPER_SUITES, suite_for
    from offmap_models.training.effort import Effort

    if model and len(env_names) != 1:
        raise InputError("--model is a model of one environment: name that ENV")
    suites = [suite_for(name, policy, max_steps, onset) for name in dict.fromkeys(env_names or PAPER_SUITES)]
    fewest = calibration_episodes * min(suite.multiple for suite in suites)
    _require_episodes(fewest, false_halt_rate, "--calibration-episodes")
    plan = Plan(
        suites=suites,
        archs=list(dict.fromkeys(archs)),
        counts=Counts(training_episodes, calibration_episodes, nominal_episodes, episodes),
        effort=Effort(minutes or (None if updates else _DEFAULT_MINUTES), updates),
        baseline_updates=baseline_updates,
        rate=false_halt_rate,
        seed=seed,
        device=device,
        players=players or os.cpu_count() or 1,
        trainers=trainers,
        out=out,
        model=model,
        training_seeds=training_seeds,
    )
    paths, failures = run(plan, lambda line: click.echo(line, err=True))
    if paths:
        click.echo(write_report(paths, false_halt_rate, out))
        click.echo(f"wrote {out / 'novelty.json'}, with tables and plots beside it")
    for name, error in failures.items():
        raise error if isinstance(error, ImportError) else OffmapError(f"{name} is not measured: {error}")


@bench.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="Where to write.")
@click.option("--false-halt-rate", type=options.Positive(), default=DEFAULT_RATE, metavar="A")
def report(runs: tuple[Path, ...], out: Path, false_halt_rate: float) -> None:
    """Put the scores of earlier novelty runs into one report. RUN is an --out folder, or a folder inside one."""
    from offmap_models.lab.benchmark.report import find_scores, write_report

    paths = find_scores(runs)
    out.mkdir(parents=True, exist_ok=True)
    click.echo(write_report(paths, false_halt_rate, out))


@bench.command(short_help="Break your environment's sensors and actuators, as a test.")
@click.argument("model_name", metavar="MODEL")
@click.argument("env_name", metavar="ENV")
@click.option("--fault", "faults", multiple=True, help="Try only this fault. Repeatable.  [default: all that apply]")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@_seed_option
@env_options
def drill(
    model_name: str, env_name: str, faults: tuple[str, ...], as_json: bool, seed: int, environment: EnvFlags
) -> None:
    """A fire drill: break ENV's sensors and actuators, and see whether MODEL halts the agent.

    ENV is a gymnasium id, a shipped task or module:factory. Use a simulator: the faults are real, and nothing stops.
    """
    from offmap_models.loading.open_model import open_model

    outcome = environment.run(open_model(model_name), env_name, faults, seed)
    click.echo(msgspec.json.encode(outcome) if as_json else outcome.as_text())


@bench.command(short_help="Train a Dreamer agent on DoorKey, and monitor it.")
@click.argument("model_name", metavar="[MODEL]", default="doorkey")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="Actor and results.")
@click.option("--updates", type=click.IntRange(1), default=400, help="Of the actor and the critic.")
@click.option("--episodes", type=_count, default=400, help="To start imagining from, to calibrate on, and to test on.")
@click.option("--false-halt-rate", type=options.Positive(), default=DEFAULT_RATE, metavar="A")
@click.option("--device", default="auto", help="Where to train. auto is CUDA where there is one.")
@_seed_option
def dreamer(
    model_name: str, out: Path, updates: int, episodes: int, false_halt_rate: float, device: str, seed: int
) -> None:
    """Train a Dreamer agent in a DoorKey model's imagination, and monitor it through its own h_t."""
    from offmap.files import write_atomically
    from offmap_models.lab.dreamer.study import measure, train_agent
    from offmap_models.loading.open_model import open_model

    model = open_model(model_name)
    _require_episodes(episodes, false_halt_rate, "--episodes")
    agent = out / f"agent-{model.digest[:8]}-{updates}-{episodes}-{seed}"
    if not agent.exists():
        train_agent(model, agent, updates, episodes, device, seed)
    result = measure(agent, episodes, false_halt_rate, seed)
    write_atomically(out / "dreamer.json", msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    click.echo(f"solved {result.solved:.1%} of {result.episodes} episodes, in {result.mean_steps:.1f} steps on average")
    click.echo(result.monitored.as_text())


@bench.command(short_help="Repeat the JANUS paper's grid experiment.")
@click.option("--seeds", type=click.IntRange(2, 500), default=20, help="Independent runs, each with its own regimes.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for janus.json and the training curves, janus.png.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def janus(seeds: int, out: Path | None, as_json: bool) -> None:
    """Repeat the JANUS paper's grid experiment over many seeds, beside its figures."""
    from rich.console import Console

    from offmap.files import write_atomically
    from offmap_models.lab.janus.display import plot, render
    from offmap_models.lab.janus.summary import benchmark

    if out:
        out.mkdir(parents=True, exist_ok=True)
    results = benchmark(seeds)
    encoded = msgspec.json.format(msgspec.json.encode(results), indent=1)
    if as_json:
        click.echo(encoded)
    else:
        Console(markup=False, highlight=False, width=120).print(*render(results), sep="\n")
    if out:
        write_atomically(out / "janus.json", encoded + b"\n")
        plot(results, out / "janus.png")


def _require_episodes(count: int, rate: float, flag: str) -> None:
    Budget(rate)
    if count < (needed := episodes_needed(rate)):
        raise InputError(f"a false-halt rate of {rate:g} needs {needed} calibration episodes: raise {flag}")
