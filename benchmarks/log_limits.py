"""Processor time and peak memory to read a wide table, and to refuse logs that are past a limit. Linux only.

python -m benchmarks.log_limits
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import numpy as np

MEASURED = """
import sys, time
from pathlib import Path
import duckdb, pyarrow
from offmap.errors import InputError
from offmap_models.logs.formats import find_episodes
start = time.process_time()
try:
    result = f"{len(find_episodes([Path(sys.argv[1])]))} read"
except InputError:
    result = "refused"
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
print(f"{result} in {time.process_time() - start:.2f} s, {peak * 1024 / 1e6:.0f} MB")
"""


def wide(columns: int, folder: Path) -> None:
    header = ",".join([*(f"obs_{index}" for index in range(columns)), "action"])
    np.savetxt(folder / "log.csv", np.random.default_rng(0).random((20, columns + 1)), "%.5f", ",", header=header)


def many_in_table(folder: Path) -> None:
    duckdb.execute(
        f"COPY (SELECT range // 2 AS episode, 0.5 AS x, 1 AS action FROM range(6000000)) TO '{folder}/log.csv'"
    )


def many_in_arrays(folder: Path) -> None:
    zeros = np.zeros(6_000_000, np.uint8)
    np.savez_compressed(folder / "log.npz", state=zeros, action=zeros, is_first=np.arange(len(zeros)) % 2 == 0)


def bomb(folder: Path) -> None:
    np.savez_compressed(folder / "log.npz", state=np.broadcast_to(np.uint8(0), (1000, 10**6)), action=np.zeros(1000))


CASES: dict[str, Callable[[Path], None]] = {
    "20 rows of 4,000 columns": partial(wide, 4000),
    "20 rows of 16,000 columns": partial(wide, 16_000),
    "3 million episodes in a CSV file": many_in_table,
    "3 million episodes in an .npz": many_in_arrays,
    "an .npz that unpacks to 1 GB": bomb,
}


def main() -> None:
    for name, write in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            print(f"{name}: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", MEASURED, folder], check=True)


if __name__ == "__main__":
    main()
