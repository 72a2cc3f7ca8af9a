"""Peak memory of `offmap replay --json` on a log, and on one ten times as large. Linux only.

python -m benchmarks.replay_memory [CASE...]
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import gymnasium as gym
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from offmap import Recorder
from tests.toy import make_model

FRAME = (56, 56, 3)
# getrusage would count the memory of the parent that forked it.
MEASURED = """
import atexit, sys
from offmap.cli import main
atexit.register(lambda: "torch" in sys.modules and print("exported", file=sys.stderr))
atexit.register(lambda: print(*(line for line in open("/proc/self/status") if "VmHWM" in line), file=sys.stderr))
main()
"""


def frames(rows: int) -> dict[str, np.ndarray]:
    return {"image": np.zeros((rows, *FRAME), np.uint8), "action": np.zeros(rows, int)}


def many_files(folder: Path, rows: int) -> None:
    for index in range(rows // 20):
        np.savez_compressed(folder / f"{index}.npz", **frames(20))


def big_file(folder: Path, rows: int) -> None:
    np.savez_compressed(folder / "all.npz", **frames(rows), is_first=np.arange(rows) % 20 == 0)


def minari(folder: Path, rows: int) -> None:
    spaces = gym.spaces.Box(0, 255, FRAME, np.uint8), gym.spaces.Discrete(7)
    steps = {name: [0] * 19 for name in ("actions", "rewards", "terminations", "truncations")}
    episode = EpisodeBuffer(observations=frames(20)["image"], **steps)
    MinariStorage.new(folder / "data", *spaces).update_episodes([episode] * (rows // 20))


def long_stream(folder: Path, rows: int) -> None:
    with Recorder(folder) as recorder:
        recorder.reset(np.zeros(3))
        for state in np.random.default_rng(0).random((rows - 1, 3)):
            recorder.step(0, state)


def table(suffix: str, folder: Path, rows: int) -> None:
    columns = "range // 200 AS episode, random() AS x_0, random() AS x_1, random() AS x_2, range % 3 AS action"
    duckdb.execute(f"COPY (SELECT {columns} FROM range({rows})) TO '{folder}/log.{suffix}'")


CASES: dict[str, tuple[Callable[[Path, int], None], int, bool]] = {
    "many-files": (many_files, 2000, True),
    "big-file": (big_file, 2000, True),
    "minari": (minari, 2000, True),
    "long-stream": (long_stream, 5000, False),
    **{suffix: (partial(table, suffix), 50_000, False) for suffix in ("csv", "parquet", "jsonl")},
}


def peak_megabytes(model: str | Path, write: Callable[[Path, int], None], rows: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), rows)
        command = [sys.executable, "-c", MEASURED, "replay", str(model), folder, "--json"]
        # A model's first run exports its graph, and that peak would hide any growth.
        for _ in range(2):
            result = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
            if not result.returncode and result.stderr.split()[-1] == "kB":
                return int(result.stderr.split()[-2]) * 1024 / 1e6
    sys.exit(result.stderr)


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        toy = make_model(Path(folder)).folder
        for name in names or CASES:
            write, rows, pixels = CASES[name]
            small, large = (peak_megabytes("doorkey" if pixels else toy, write, size) for size in (rows, 10 * rows))
            print(f"{name}: {small:.0f} MB at {rows:,} rows, {large:.0f} MB at {10 * rows:,}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
