"""Scripted DoorKey policies. They read the true grid, and plan again at every step."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.world_object import Door, Goal, Key, Lava
from minigrid.minigrid_env import MiniGridEnv

from offmap.errors import InputError
from offmap_models.lab.doorkey import Cell, find

_MOVES = (Actions.left, Actions.right, Actions.forward)
_HEADINGS = ((1, 0), (0, 1), (-1, 0), (0, -1))


class ShortestPath:
    """Key, door, goal, each by a shortest path. Each episode draws its tie-breaks and its share of random actions."""

    def __init__(self, env: gym.Env[Any, Any], rng: np.random.Generator, noise: Sequence[float] = (0.0,)) -> None:
        if not isinstance(env.unwrapped, MiniGridEnv):
            raise InputError("the shortest-path policies need a MiniGrid environment, such as doorkey")
        self._world = env.unwrapped
        self._rng = rng
        self._noise_levels = noise
        self._draw_style()

    def _draw_style(self) -> None:
        self._noise = self._rng.choice(self._noise_levels)
        self._preference = [_MOVES[index] for index in self._rng.permutation(len(_MOVES))]
        # A learned policy's mistakes are often only moves, while an epsilon-greedy one tries every action.
        self._random_actions = int(self._rng.choice([len(_MOVES), len(Actions), len(Actions)]))

    def __call__(self, observation: Any) -> int:
        if self._world.step_count == 0:
            self._draw_style()
        planned = None if self._rng.random() < self._noise else self._plan()
        return int(self._rng.integers(self._random_actions) if planned is None else planned)

    def _plan(self) -> int | None:
        world = self._world
        door, key = find(world, Door), find(world, Key)
        if (to_goal := self._first_move(find(world, Goal), Actions.forward)) is not None:
            return to_goal
        leaf = door and world.grid.get(*door)
        if isinstance(leaf, Door) and not leaf.is_open and (world.carrying or not leaf.is_locked):
            return self._first_move(door, Actions.toggle)
        return self._first_move(key, Actions.pickup)

    def _first_move(self, target: Cell | None, on_arrival: int) -> int | None:
        """The first action on a shortest way to facing `target`, or `on_arrival` once there."""
        x, y = map(int, self._world.agent_pos)
        start = (x, y, int(self._world.agent_dir))
        frontier: deque[tuple[tuple[int, int, int], int | None]] = deque([(start, None)])
        seen = {start}
        while frontier:
            (x, y, heading), first = frontier.popleft()
            ahead = (x + _HEADINGS[heading][0], y + _HEADINGS[heading][1])
            if ahead == target:
                return on_arrival if first is None else first
            poses = {
                Actions.left: (x, y, (heading - 1) % 4),
                Actions.right: (x, y, (heading + 1) % 4),
                Actions.forward: (*ahead, heading) if self._walkable(ahead) else start,
            }
            for move in self._preference:
                if poses[move] not in seen:
                    seen.add(poses[move])
                    frontier.append((poses[move], move if first is None else first))
        return None

    def _walkable(self, cell: Cell) -> bool:
        thing = self._world.grid.get(*cell)
        return thing is None or (thing.can_overlap() and not isinstance(thing, Lava))


def competent(env: gym.Env[Any, Any], rng: np.random.Generator) -> ShortestPath:
    """The range of policies that one might deploy: from optimal to 30% random."""
    return ShortestPath(env, rng, noise=(0.0, 0.0, 0.05, 0.1, 0.2, 0.3))


def exploring(env: gym.Env[Any, Any], rng: np.random.Generator) -> ShortestPath:
    """From optimal to mostly random, so that a model sees the whole state space."""
    return ShortestPath(env, rng, noise=(0.0, 0.0, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6))


def roaming(env: gym.Env[Any, Any], rng: np.random.Generator) -> ShortestPath:
    """Mostly random, so that it also turns back and leaves the goal's room."""
    return ShortestPath(env, rng, noise=(0.1, 0.5, 0.7, 0.8, 0.9))


class Lingering(ShortestPath):
    """Optimal up to the goal. If the episode goes on after that, it has no plan left, and moves at random."""

    def __call__(self, observation: Any) -> int:
        action = super().__call__(observation)
        if tuple(self._world.agent_pos) == find(self._world, Goal):
            self._noise, self._random_actions = 1.0, len(_MOVES)
        return action
