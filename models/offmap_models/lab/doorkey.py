"""MiniGrid's DoorKey-6x6 from pixels, and its six novelties (Zollicoffer et al. 2025, Appendix E)."""

from typing import Any, SupportsFloat, cast

import gymnasium as gym
from minigrid.core.actions import Actions
from minigrid.core.world_object import Door, Goal, Key, Lava
from minigrid.minigrid_env import MiniGridEnv
from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

Cell = tuple[int, int]
_TELEPORT_ROW = 5


def make(novelty: str | None = None) -> gym.Env[Any, Any]:
    """The 56x56x3 view of DoorKey-6x6. With a novelty, `info["novel"]` is true from its onset on."""
    env = gym.make("MiniGrid-DoorKey-6x6-v0")
    changed = (NOVELTIES | _OTHERS)[novelty](env) if novelty else env
    return cast(gym.Env[Any, Any], ImgObsWrapper(RGBImgPartialObsWrapper(changed)))


def find(world: MiniGridEnv, kind: type) -> Cell | None:
    for index, thing in enumerate(world.grid.grid):
        if isinstance(thing, kind):
            return index % world.width, index // world.width
    return None


class _Novelty(gym.Wrapper[Any, Any, Any, Any]):
    """A lasting change. Its onset is the first row that shows it to the agent."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.world = cast(MiniGridEnv, env.unwrapped)
        self.shown = False
        self.changed_cells: list[Cell] = []

    def change_layout(self) -> list[Cell]:
        return []

    def change_action(self, action: int) -> int:
        return action

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        self.shown = False
        self.changed_cells = self.change_layout()
        return self.world.gen_obs(), info | self._novel()

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(self.change_action(int(action)))
        return observation, reward, terminated, truncated, info | self._novel()

    def _novel(self) -> dict[str, bool]:
        if self.changed_cells and not self.shown:
            _, visible = self.world.gen_obs_grid()
            places = (self.world.relative_coords(*cell) for cell in self.changed_cells)
            self.shown = any(place is not None and visible[place] for place in places)
        return {"novel": self.shown}

    @property
    def ahead(self) -> Any:
        return self.world.grid.get(*self.world.front_pos)


class BrokenDoor(_Novelty):
    """The door no longer opens, even with the key."""

    def change_action(self, action: int) -> int:
        if action == Actions.toggle and isinstance(self.ahead, Door) and self.world.carrying:
            self.shown = True
            return int(Actions.done)
        return action


class HeavyKey(_Novelty):
    """The key can no longer be picked up."""

    def change_action(self, action: int) -> int:
        if action == Actions.pickup and isinstance(self.ahead, Key):
            self.shown = True
            return int(Actions.done)
        return action


class ActionFlip(_Novelty):
    """Left and right are swapped."""

    def change_action(self, action: int) -> int:
        if action in (Actions.left, Actions.right):
            self.shown = True
            return int(Actions.left + Actions.right - action)
        return action


class Teleport(_Novelty):
    """From row 5 on, the agent is moved to another free cell before each action."""

    def change_action(self, action: int) -> int:
        if self.world.step_count + 1 >= _TELEPORT_ROW:
            self.shown = True
            self.world.agent_pos = self.world.place_obj(None)
        return action


class LavaGap(_Novelty):
    """Lava lies beside the goal, leaving the cell above it as the gap."""

    def change_layout(self) -> list[Cell]:
        x, y = cast(Cell, find(self.world, Goal))
        # In the narrow layout the goal's neighbour is a piece of the dividing wall.
        self.world.grid.set(x - 1, y, Lava())
        return [(x - 1, y)]


class DoorGone(_Novelty):
    """Where the door was there is empty space."""

    gone: type = Door

    def change_layout(self) -> list[Cell]:
        cell = cast(Cell, find(self.world, self.gone))
        self.world.grid.set(*cell, None)
        return [cell]


class KeyGone(DoorGone):
    gone = Key


class FakeGoal(_Novelty):
    """The goal no longer ends the episode. Only the steps that start on it are novel: the rest was always possible."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self.shown = tuple(self.world.agent_pos) == find(self.world, Goal)
        observation, _, _, truncated, info = super().step(action)
        return observation, 0.0, False, truncated, info


class BothSides(_Novelty):
    """For training the paper's KLExplored model: the agent starts on either side of the door."""

    def change_layout(self) -> list[Cell]:
        self.world.place_agent()
        return []


_OTHERS: dict[str, type[_Novelty]] = {kind.__name__: kind for kind in (KeyGone, FakeGoal, BothSides)}
NOVELTIES: dict[str, type[_Novelty]] = {
    kind.__name__: kind for kind in (BrokenDoor, ActionFlip, Teleport, HeavyKey, LavaGap, DoorGone)
}
