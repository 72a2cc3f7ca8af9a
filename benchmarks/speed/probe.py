"""Timings that use only the public interface, so that any release can run this file: probe.py NAME ARGUMENT..."""

import json
import logging
import sys
import time
from pathlib import Path
from statistics import median

import gymnasium as gym
import numpy as np

import offmap
from offmap_models import LocalMonitor

_HALTS = 15
_CALM_STEPS = 30


def _episodes(logs: str) -> list[tuple[np.ndarray, np.ndarray]]:
    episodes = []
    for path in sorted(Path(logs).glob("*.npz")):
        with np.load(path) as file:
            episodes.append((file["state"], file["action"]))
    return episodes


def local_step(model: str, logs: str, seconds: str) -> dict[str, float]:
    """In shadow mode, so that a false halt cannot end the run. CPU time counts every thread."""
    times, episodes = [], _episodes(logs)
    with LocalMonitor(model, shadow=True, timeout=30) as monitor:
        end, used = time.perf_counter() + float(seconds), time.process_time()
        while time.perf_counter() < end:
            states, actions = episodes[len(times) % len(episodes)]
            monitor.reset(states[0])
            for state, action in zip(states[1:], actions[1:], strict=True):
                start = time.perf_counter()
                monitor.step(action, state)
                times.append(time.perf_counter() - start)
        used = time.process_time() - used
    return {"step_us": 1e6 * median(times), "step_cpu_us": 1e6 * used / len(times)}


def local_halt(model: str, logs: str) -> dict[str, float]:
    """From the call of a step with a wildly wrong reading until `on_halt` runs."""
    stops, delays = [], []
    with LocalMonitor(model, on_halt=lambda _: stops.append(time.perf_counter()), timeout=30) as monitor:
        for states, actions in [each for each in _episodes(logs) if len(each[0]) > _CALM_STEPS + 1][:_HALTS]:
            verdict = monitor.reset(states[0])
            for row in range(1, _CALM_STEPS + 1):
                verdict = monitor.step(actions[row], states[row])
            if not verdict.halted:
                faulty, start = states[_CALM_STEPS + 1] + 1000, time.perf_counter()
                verdict = monitor.step(actions[_CALM_STEPS + 1], faulty)
                assert verdict.halted
                delays.append(stops[-1] - start)
            monitor.clear(verdict.halt_id, by="benchmark", reason="next trial")
    return {"to_on_halt_us": 1e6 * median(delays)}


def vector(url: str, env_id: str, count: str, seconds: str) -> dict[str, float]:
    envs = gym.make_vec(env_id, int(count), vectorization_mode="sync")
    monitored = offmap.VectorMonitored(envs, url, agent="env", shadow=True, timeout=30)
    monitored.action_space.seed(0)
    monitored.reset(seed=0)
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < float(seconds):
        monitored.step(monitored.action_space.sample())
        steps += int(count)
    monitored.close()
    return {"vector_steps_per_s": steps / elapsed}


if __name__ == "__main__":
    logging.getLogger("offmap").setLevel(logging.ERROR)
    probes = {probe.__name__: probe for probe in (local_step, local_halt, vector)}
    print(json.dumps(probes[sys.argv[1]](*sys.argv[2:])))
