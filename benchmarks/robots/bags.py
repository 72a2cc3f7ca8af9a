"""Memory and speed of reading a large bag, beside `rosbags` alone on the same topics.

    python -m benchmarks.robots.bags FOLDER [--gigabytes 1] [--storage mcap]

It writes two bags into FOLDER, unless they are there: one that is mostly raw camera frames, and one of small
messages only. Each is read in a process of its own, and the best of three runs counts.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

_RATE = 30
_SMALL = "rate: 30\naction: /cmd_vel\nobservations:\n  joints: /joint_states\n  imu: /imu\n  scan: /scan\n"
_MAPPINGS = {"camera": _SMALL + "  camera: /camera\n", "small": _SMALL}


def _events(kind: str, size: float) -> Iterator[tuple[float, str, str, Any]]:
    from tests.bags import IMU, JOINT_STATE, TWIST, message

    rng = np.random.default_rng(0)
    joints = {"name": [f"joint{index}" for index in range(26)]} | {
        field: rng.normal(size=26) for field in ("position", "velocity", "effort")
    }
    each_step = [
        ("/joint_states", JOINT_STATE, joints),
        ("/cmd_vel", TWIST, {}),
        *[("/imu", IMU, {})] * 3,
        ("/scan", "sensor_msgs/msg/LaserScan", {"range_max": 9, "ranges": rng.uniform(1, 8, 720)}),
    ]
    if kind == "camera":
        frame = {"height": 480, "width": 640, "step": 1920, "encoding": "rgb8", "data": rng.integers(0, 256, 921_600)}
        each_step.append(("/camera", "sensor_msgs/msg/Image", frame))
    built = [(topic, name, message(name, values)) for topic, name, values in each_step]
    for step in range(round(size / (5_400 + 921_600 * (kind == "camera")))):
        for place, event in enumerate(built):
            yield (step + place / 20) / _RATE, *event


def _with_rosbags(bag: Path, mapping: Path) -> None:
    from rosbags.highlevel import AnyReader

    with AnyReader([bag]) as reader:
        for connection, _, content in reader.messages():
            reader.deserialize(content, connection.msgtype)


def _with_offmap(bag: Path, mapping: Path) -> None:
    from offmap_models.logs.formats import find_episodes
    from offmap_models.logs.options import ReadOptions

    [episode] = find_episodes([bag], ReadOptions(mapping=mapping))
    assert sum(len(rows["action"]) for rows in episode.read([*episode.keys, "action"])) == episode.rows


def _measure(reader: str, bag: str, mapping: str) -> None:
    """Imports are not timed, but their memory counts."""
    import rosbags.highlevel  # noqa: F401

    import offmap_models.logs.robots.bags  # noqa: F401

    start, start_cpu = time.perf_counter(), time.process_time()
    {"rosbags": _with_rosbags, "offmap": _with_offmap}[reader](Path(bag), Path(mapping))
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps([time.perf_counter() - start, time.process_time() - start_cpu, int(peak.split()[1]) / 1024]))


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--gigabytes", default=1.0)
@click.option("--storage", type=click.Choice(["mcap", "sqlite3"]), default="mcap")
@click.option("--runs", default=3)
def main(folder: Path, gigabytes: float, storage: str, runs: int) -> None:
    from tests.bags import write_bag

    folder.mkdir(parents=True, exist_ok=True)
    for kind, text in _MAPPINGS.items():
        bag, mapping = folder / f"{kind}-{gigabytes:g}-{storage}", folder / f"{kind}.yaml"
        mapping.write_text(text)
        if not (bag / "metadata.yaml").exists():
            write_bag(bag, _events(kind, gigabytes * 1e9), storage)
        size = sum(file.stat().st_size for file in bag.iterdir()) / 1e9
        for reader in ("rosbags", "offmap"):
            code = "import sys; from benchmarks.robots.bags import _measure; _measure(*sys.argv[1:])"
            command = [sys.executable, "-c", code, reader, str(bag), str(mapping)]
            seconds, cpu, peak = min(json.loads(subprocess.check_output(command)) for _ in range(runs))
            click.echo(f"{kind}, {size:.2f} GB, {reader}: {seconds:.1f} s ({cpu:.1f} s of CPU), peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
