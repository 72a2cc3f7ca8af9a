"""Four Atari games at 64x64, with the twelve novelties of Zollicoffer et al. 2025 (Appendix E) and five others.

A novelty rewrites the console's RAM, or the action, before every emulator frame. The addresses are HackAtari's
(Delfosse et al. 2024) and AtariARI's (Anand et al. 2019).
Where the paper leaves room: InvisibleCars gives the cars the road's colour, but not their tyres. OneArm shortens one
punch. BodySwitch swaps the boxers' colours. Kangaroo has one difficulty, so Difficulty+ jumps to its third level.
Actions are sticky, and a step is four frames.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms
from PIL import Image

from offmap.spaces import Array

CHANGE_ROW = 100
_SIDE = 64
_FRAMES_A_STEP = 4
_MOST_IDLE_STARTS = 30

Edit: TypeAlias = Callable[[Array, int], dict[int, int]]
"""(RAM, frames since the change began) -> the bytes to write."""


def _fill(addresses: Iterable[int], value: int) -> dict[int, int]:
    return dict.fromkeys(addresses, value)


def _frozen_cars(ram: Array, frame: int) -> dict[int, int]:
    return _fill(range(33, 43), 100) | _fill(range(108, 113), 15) | _fill(range(113, 118), 150)


class _Held:
    """Keeps some bytes as they were when the change began."""

    def __init__(self, *addresses: int) -> None:
        self._values = _fill(addresses, 0)

    def __call__(self, ram: Array, frame: int) -> dict[int, int]:
        if not frame:
            self._values = {address: int(ram[address]) for address in self._values}
        return self._values


NOVELTIES: dict[str, dict[str, Edit]] = {
    "freeway": {
        "InvisibleCars": lambda ram, frame: _fill(range(77, 87), 6),
        "ColorCars": lambda ram, frame: _fill(range(77, 87), 0),
        "FrozenCars": _frozen_cars,
        "EmptyLane": lambda ram, frame: {112: 3},
    },
    "boxing": {
        "OneArm": lambda ram, frame: {101: 128},
        "BodySwitch": lambda ram, frame: {1: 0, 2: 12},
        "Doppleganger": lambda ram, frame: {1: 0},
        "StillOpponent": _Held(33, 35),
    },
    "kangaroo": {
        "FloorSwap": lambda ram, frame: {} if frame else {17: 65, 16: 12, 33: 255},
        "Difficulty+": lambda ram, frame: {36: 2},
        "DisableMonkey": lambda ram, frame: _fill(range(8, 12), 127),
        "NoCoconut": lambda ram, frame: {33: 255, 35: 255},
    },
    "seaquest": {
        "DisableEnemy": lambda ram, frame: _fill([36, 37, 38, 39, 60], 0),
        "GravityDrift": lambda ram, frame: {97: int(ram[97]) + 1} if frame % 5 == 0 and ram[97] < 105 else {},
        "UnlimitedOxygen": lambda ram, frame: {102: 63} if ram[97] > 13 else {},
    },
}
# (action, frames since the change began) -> the action that the console gets.
_ACTION_NOVELTIES: dict[str, Callable[[Action, int], Action]] = {
    "SlowChicken": lambda action, frame: Action.NOOP if frame % 4 == 0 else action,
    "NoTorpedoes": lambda action, frame: Action.__members__[action.name.removesuffix("FIRE") or "NOOP"],
}


class _Console:
    """An emulator. As in DreamerV2, a step shows the brighter of its last two frames."""

    def __init__(self, game: str) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ALEInterface()
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.setInt("random_seed", 0)
        self.ale.loadROM(str(roms.get_rom_path(game)))
        self.ale.reset_game()
        self.start = self.ale.cloneState(include_rng=True)

    def run(self, actions: list[Action], edit: Edit | None = None, frame: int = 0) -> tuple[Array, float]:
        reward, screens = 0.0, []
        for offset, action in enumerate(actions):
            for address, value in (edit(self.ale.getRAM(), frame + offset) if edit else {}).items():
                self.ale.setRAM(address, value)
            reward += self.ale.act(action)
            if offset >= len(actions) - 2:
                screens.append(self.ale.getScreenRGB())
        shrunk = Image.fromarray(np.maximum(*screens)).resize((_SIDE, _SIDE), Image.Resampling.BOX)
        return np.array(shrunk), reward


class Atari(gym.Env[Array, int]):
    """A change begins in `CHANGE_ROW`. Its onset is the first row that an unchanged twin console draws otherwise."""

    def __init__(self, game: str, novelty: str | None = None) -> None:
        self._console = _Console(game)
        self._swap = _ACTION_NOVELTIES.get(novelty or "")
        self._edit = NOVELTIES[game][novelty] if novelty and not self._swap else None
        self._twin = _Console(game) if novelty else None
        self._actions = self._console.ale.getMinimalActionSet()
        self.action_names = [action.name for action in self._actions]
        self.action_space = gym.spaces.Discrete(len(self._actions))  # type: ignore[assignment]
        self.observation_space = gym.spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._row, self._shown, self._held = 0, False, Action.NOOP
        self._console.ale.restoreState(self._console.start)
        idle = _FRAMES_A_STEP + int(self.np_random.integers(_FRAMES_A_STEP * _MOST_IDLE_STARTS))
        return self._console.run([Action.NOOP] * idle)[0], {"novel": False}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._row += 1
        frames = []
        # Stickiness is drawn here, not by the emulator, so that the twin gets the same.
        for sticks in self.np_random.random(_FRAMES_A_STEP) < 0.25:
            self._held = self._held if sticks else self._actions[int(action)]
            frames.append(self._held)
        changed = self._row >= CHANGE_ROW
        if self._twin and self._row == CHANGE_ROW:
            self._twin.ale.restoreState(self._console.ale.cloneState(include_rng=True))
        age = _FRAMES_A_STEP * (self._row - CHANGE_ROW)
        given = [self._swap(each, age + i) for i, each in enumerate(frames)] if changed and self._swap else frames
        image, reward = self._console.run(given, self._edit if changed else None, age)
        if self._twin and changed and not self._shown:
            self._shown = not np.array_equal(image, self._twin.run(frames)[0])
        return image, reward, self._console.ale.game_over(), False, {"novel": self._shown}
