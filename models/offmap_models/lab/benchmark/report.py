"""The benchmark's results as JSON and as Markdown tables."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import msgspec

from offmap.errors import InputError
from offmap.files import write_atomically
from offmap_models.drills.catches import caught_text, figure, table
from offmap_models.lab.benchmark.metrics import Row, evaluate, labeller
from offmap_models.lab.benchmark.plots import plot_catches, plot_divergences
from offmap_models.lab.benchmark.scores import SCORES_FILE, Facts, Scores

CAUGHT_TARGET = 0.95
_DELAY_ALLOWANCE = 0.5
# A delay counts only if half the episodes are caught. A rule with many false halts is left out of comparisons.
_TIMED_SHARE, _MOST_FALSE_HALTS = 0.5, 0.1
_EFFORTS = ("steps", "updates", "seconds")
Key = TypeVar("Key")


def find_scores(runs: Sequence[Path]) -> list[Path]:
    found = {run: sorted(run.rglob(SCORES_FILE)) for run in runs}
    if empty := [run for run, paths in found.items() if not paths]:
        raise InputError(f"{empty[0]} holds no {SCORES_FILE}: it is not a finished run of `offmap bench novelty`")
    return list(dict.fromkeys(path.resolve() for paths in found.values() for path in paths))


def write_report(paths: Sequence[Path], rate: float, out: Path) -> str:
    """Writes novelty.json, novelty.md and the plots, and returns the tables."""
    facts, rows, repeats, seen = list[Facts](), list[Row](), list[Row](), set[tuple[str, str, int]]()
    for scores in map(Scores.open, paths):
        suite, arch, repeat = run = scores.facts.suite.name, scores.facts.arch, scores.facts.repeat
        if run in seen:
            raise InputError(f"there are two runs of {suite} ({arch}): name only one of them")
        seen.add(run)
        if repeat:
            repeats += (row for row in evaluate(scores, rate) if row.method == "offmap")
        else:
            facts.append(scores.facts)
            rows += evaluate(scores, rate)
    if not rows:
        raise InputError("these runs hold only further training seeds: name the first seed's too")
    tables = [_summary(rows), _cells(rows), *([_seeds(rows, repeats)] if repeats else []), _environments(facts, rows)]
    text = "\n".join(tables)
    write_atomically(out / "novelty.json", b"[\n" + b",\n".join(map(_json_line, rows + repeats)) + b"\n]\n")
    write_atomically(out / "novelty.md", text.encode())
    plot_catches(rows, out / "caught.png")
    plot_divergences(facts, out / "divergences.png")
    return text


def _json_line(row: Row) -> bytes:
    """Each row has a line of its own, so that two runs can be compared by `diff`."""
    fields = asdict(row).items()
    flat = {k: v for name, value in fields for k, v in (value if isinstance(value, dict) else {name: value}).items()}
    return msgspec.json.encode({name: _rounded(value) for name, value in flat.items()})


def _rounded(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_rounded(each) for each in value]
    return round(value, 5) if isinstance(value, float) else value


def _grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _caught(rows: Iterable[Row]) -> str:
    met = [row.catches.caught >= CAUGHT_TARGET for row in rows]
    return f"{sum(met)} of {len(met)}" if met else "-"


def _in_time(row: Row, papers_delay: float | None) -> bool:
    delay = row.catches.delay
    soon = delay is not None and papers_delay is not None and delay <= papers_delay + _DELAY_ALLOWANCE
    return soon and row.catches.caught >= _TIMED_SHARE


def _summary(rows: Sequence[Row]) -> str:
    bounds = {(row.env, row.arch, row.novelty): row.paper_delay for row in rows if row.method == "offmap"}

    def line(label: str, group: list[Row]) -> list[str]:
        nominal = list({row.env: row.nominal for row in group}.values())
        delays = [bounds[row.env, row.arch, row.novelty] for row in group]
        timed = sum(delay is not None for delay in delays)
        return [
            label,
            _caught(row for row in group if not row.held_out),
            _caught(row for row in group if row.held_out),
            f"{fmean(row.catches.caught for row in group):.0%}",
            f"{sum(map(_in_time, group, delays))} of {timed}" if timed else "-",
            f"{fmean(row.auc for row in group):.2f}",
            f"{fmean(each.false_per_episode for each in nominal):.1%}",
            f"{fmean(each.false_per_step for each in nominal):.2%}",
            f"{fmean(row.microseconds for row in group):,.0f}",
        ]

    header = ["Method", "95% caught", "of the fresh ones", "Mean caught", "As soon as the paper's bound", "AUC"]
    header += ["False: episodes", "steps", "µs a step"]
    return table(header, (line(*entry) for entry in _grouped(rows, labeller(rows, "method")).items()))


def _cells(rows: Sequence[Row]) -> str:
    def line(group: list[Row]) -> list[str]:
        ours, by_method = group[0], {row.method: row for row in group}
        rivals = [row for row in group if not row.method.startswith("offmap")]
        rivals = [row for row in rivals if row.nominal.false_per_episode <= _MOST_FALSE_HALTS]
        best = min(rivals, key=lambda row: row.catches.charged_delay, default=None)
        bound = by_method.get("kl-bound")
        papers = bound or by_method.get("pp-mare")
        return [
            labeller(rows, "env")(ours),
            ours.novelty,
            caught_text(ours.catches),
            figure(ours.catches.delay),
            figure(ours.catches.charged_delay),
            figure(ours.paper_delay, 2),
            f"{ours.auc:.2f} / {figure(papers.auc if papers else None, 2)} / {figure(ours.paper_auc, 2)}",
            _brief(bound) if bound else "-",
            f"{best.method} {_brief(best)}" if best and best.catches.caught else "-",
        ]

    header = ["Environment", "Novelty", "Caught (interval)", "Delay", "with misses", "Paper's delay"]
    header += ["AUC: offmap / kl (or pp_mare) / paper", "KL bound here", "Best other method"]
    return table(header, map(line, _grouped(rows, lambda row: (row.env, row.arch, row.novelty)).values()))


def _seeds(rows: Sequence[Row], repeats: Sequence[Row]) -> str:
    def line(group: list[Row]) -> list[str]:
        by_seed = [own for _, own in sorted(_grouped(group, lambda row: row.repeat).items())]
        figures: list[Callable[[list[Row]], object]] = [
            lambda own: _caught(row for row in own if not row.held_out),
            lambda own: _caught(row for row in own if row.held_out),
            lambda own: sum(_in_time(row, row.paper_delay) for row in own),
            lambda own: own[0].nominal.false_halts,
        ]
        return [labeller(rows, "env")(group[0]), *(", ".join(str(each(own)) for own in by_seed) for each in figures)]

    header = ["By training seed", "95% caught", "of the fresh ones", "As soon as the paper's bound", "False halts"]
    ours = [*(row for row in rows if row.method == "offmap"), *repeats]
    return table(header, map(line, _grouped(ours, lambda row: (row.env, row.arch)).values()))


def _brief(row: Row) -> str:
    return f"{row.catches.caught:.0%} ({figure(row.catches.delay)})"


def _environments(facts: Sequence[Facts], rows: Sequence[Row]) -> str:
    nominal = {(row.env, row.arch): row.nominal for row in rows if row.method == "offmap"}

    def line(each: Facts) -> list[str]:
        halts = nominal[each.suite.name, each.arch]
        return [
            each.suite.name,
            f"{each.suite.policy} ({each.mean_return:.3g})",
            f"{each.arch}, {each.parameters / 1e6:.1f}M, {each.state_size}",
            ", ".join(f"{each.training[unit]:,.0f} {unit}" for unit in _EFFORTS if unit in each.training) or "-",
            f"{halts.false_halts} of {halts.nominal_episodes} ({halts.false_halts_allowed})",
        ]

    header = ["Environment", "Policy (return)", "Model, weights, state", "Training", "False halts (allowed)"]
    return f"{table(header, map(line, facts))}\nHardware: {'; '.join(sorted({each.hardware for each in facts}))}.\n"
