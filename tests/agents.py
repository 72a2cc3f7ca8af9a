"""Agents for tests of the service and the client."""

import multiprocessing
import warnings
from urllib.parse import quote

from tests.toy import ToyEnv

# Far longer than a loaded machine needs: a test of the deadline sets its own.
PATIENT = {"timeout": 30, "connect_timeout": 30}


def episode(steps=10, seed=0, broken_at=None):
    """(action, observation) for each row, with the world broken at that row."""
    env = ToyEnv(steps)
    rows = [(None, env.reset(seed=seed)[0])]
    for row in range(1, steps + 1):
        env.broken = row == broken_at
        action = int(env.np_random.integers(3))
        rows.append((action, env.step(action)[0]))
    return rows


def feed(monitor, rows):
    return [monitor.reset(obs) if action is None else monitor.step(action, obs) for action, obs in rows]


def post_step(service, agent, action, observation, **more):
    """Without `max_gap`, unless it is given: most tests leave their agents in mid-episode."""
    body = {"observation": observation.tolist(), "action": action, "first": action is None, "max_gap": None, **more}
    return service.http.post(f"/v1/agents/{quote(agent, safe='')}/steps", json=body)


def post_rows(service, agent, rows, **more):
    return [post_step(service, agent, *row, **more).raise_for_status().json() for row in rows]


def in_forked_child(function):
    """Run `function` there, and fail if it raises or hangs."""
    child = multiprocessing.get_context("fork").Process(target=function)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
