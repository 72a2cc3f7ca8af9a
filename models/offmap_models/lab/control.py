"""Four control suite tasks at 64x64, with the 24 novelties of Zollicoffer et al. 2025 (Appendix E) and six others.

A change of physics is a second compiled model, which takes over the first one's state at the onset.
Where the paper leaves room: Damp adds 1 or 2 to every joint's damping, which is vast for cartpole's 0.000002 and slight
for the quadruped's 30. Friction adds 6 or 10 to every surface's 0.7. Perturb changes the body in step 1, and lifts it
clear of the floor. Noise is Gaussian, in grey levels from 0 to 255.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np

from offmap.spaces import Array
from offmap_models.drills.faults.environments import Noise
from offmap_models.lab.gaits.policy import stand_up

if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")

import mujoco
from dm_control import suite
from dm_control.mujoco.engine import Camera
from dm_control.mujoco.wrapper import MjModel
from dm_control.rl.control import PhysicsError
from dm_control.suite import common

_SIDE = 64
_ACTION_REPEAT = 2
# The suite's own limit is 1,000 of its steps.
_EPISODE_STEPS = 1000 // _ACTION_REPEAT
_LATE_ONSET = 30
_TASKS = {"cartpole": "balance", "walker": "walk", "quadruped": "run", "humanoid": "stand"}
_CAMERAS = {"quadruped": 2}
_QUADRUPED_FLOOR = 100

Edit: TypeAlias = Callable[[Any], None]
"""Changes a `mujoco.MjSpec`."""


def _pole_mass(mass: float, spec: Any) -> None:
    spec.geom("pole_1").mass = mass


def _thigh_length(half_length: float, spec: Any) -> None:
    for side in ("left", "right"):
        thigh = spec.geom(f"{side}_thigh")
        spec.body(f"{side}_leg").pos[2] -= 2 * (half_length - thigh.size[1])
        thigh.size[1], thigh.pos[2] = half_length, -half_length


def _shin_length(reach: float, spec: Any) -> None:
    for leg in ("front_left", "front_right", "back_left", "back_right"):
        spec.geom(f"shin_{leg}").fromto[3:] = spec.body(f"ankle_{leg}").pos = [reach, 0, -reach]


def _head_size(radius: float, spec: Any) -> None:
    spec.geom("head").size[0] = radius


def _more_damping(extra: float, spec: Any) -> None:
    for joint in spec.joints:
        if joint.type != mujoco.mjtJoint.mjJNT_FREE:
            joint.damping += np.eye(np.size(joint.damping))[0] * extra


def _more_friction(extra: float, spec: Any) -> None:
    for geom in spec.geoms:
        geom.friction[0] += extra


def _motor_strength(share: float, prefix: str, spec: Any) -> None:
    for motor in spec.actuators:
        if motor.name.startswith(prefix):
            motor.gear[0] *= share


def _gravity(share: float, degrees: float, spec: Any) -> None:
    slope = np.radians(degrees)
    spec.option.gravity = -9.81 * share * np.array([np.sin(slope), 0, np.cos(slope)])


def _torso_density(share: float, spec: Any) -> None:
    spec.geom("torso").density *= share


def _levels(name: str, edit: Callable[..., None], onset: int, low: float, high: float) -> dict[str, tuple[Edit, int]]:
    return {f"Low{name}": (partial(edit, low), onset), f"High{name}": (partial(edit, high), onset)}


_DAMPING = _levels("Damp", _more_damping, _LATE_ONSET, 1, 2)
_FRICTION = _levels("Friction", _more_friction, 1, 6, 10)
_PHYSICS = {
    "cartpole": _levels("Perturb", _pole_mass, 1, 5, 10) | _DAMPING,
    "walker": _levels("Perturb", _thigh_length, 1, 0.3, 1) | _FRICTION,
    "quadruped": _levels("Perturb", _shin_length, 1, 1, 2) | _DAMPING,
    "humanoid": _levels("Perturb", _head_size, 1, 0.2, 0.3) | _FRICTION,
}
_PHYSICS["cartpole"] |= {"WeakMotor": (partial(_motor_strength, 0.7, ""), _LATE_ONSET)}
_PHYSICS["walker"] |= {
    "LowGravity": (partial(_gravity, 0.8, 0), _LATE_ONSET),
    "DeadAnkle": (partial(_motor_strength, 0, "left_ankle"), _LATE_ONSET),
}
_PHYSICS["quadruped"] |= {
    "Slope": (partial(_gravity, 1, 5), _LATE_ONSET),
    "HeavyTorso": (partial(_torso_density, 1.5), _LATE_ONSET),
}
_PHYSICS["humanoid"] |= {"WeakMotors": (partial(_motor_strength, 0.8, ""), _LATE_ONSET)}
# As strengths of `Noise`: 5 and 30 grey levels.
_NOISE = {"LowNoise": 0.5, "HighNoise": 3}


def make(domain: str, novelty: str | None = None) -> gym.Env[Any, Any]:
    if novelty in _NOISE:
        return Noise(Control(domain), _LATE_ONSET, strength=_NOISE[novelty])
    return Control(domain, *(_PHYSICS[domain][novelty] if novelty else ()))


def _edited(domain: str, kind: Any, edit: Edit) -> Any:
    module = getattr(suite, domain)
    text = module.make_model(_QUADRUPED_FLOOR) if domain == "quadruped" else module.get_model_and_assets()[0]
    spec = mujoco.MjSpec.from_string(text.decode(), include=dict(common.ASSETS))
    edit(spec)
    return kind.from_model(MjModel(spec.compile()))


def _camera(physics: Any, domain: str) -> Any:
    """Without shadows, reflections and fine meshes, which take most of the time to draw."""
    physics.model.vis.global_.offwidth = physics.model.vis.global_.offheight = _SIDE
    quality = physics.model.vis.quality
    quality.shadowsize, quality.numslices, quality.numstacks, quality.numquads = 0, 8, 4, 2
    # A plane's third size only says how finely it is drawn.
    physics.named.model.geom_size["floor", 2] = 10
    camera = Camera(physics, _SIDE, _SIDE, _CAMERAS.get(domain, 0))
    camera.scene.flags[[int(mujoco.mjtRndFlag.mjRND_SHADOW), int(mujoco.mjtRndFlag.mjRND_REFLECTION)]] = 0
    return camera


def _lift_clear_of_floor(physics: Any) -> None:
    """A limb that grew into the floor would be shot out of it, which is not the novelty."""
    if physics.model.njnt < 3:
        return
    floor = physics.model.name2id("floor", "geom")
    height = 2 if physics.model.jnt_type[0] == mujoco.mjtJoint.mjJNT_FREE else 0
    while any(floor in contact.geom and contact.dist < -0.02 for contact in physics.data.contact):
        physics.data.qpos[height] += 0.01
        physics.forward()


class Control(gym.Env[Array, Array]):
    def __init__(self, domain: str, edit: Edit | None = None, onset: int | None = None) -> None:
        self._env = suite.load(domain, _TASKS[domain])
        self.domain = domain
        self.substeps = _ACTION_REPEAT * round(self._env.control_timestep() / self._env.physics.timestep())
        self._changed = _edited(domain, type(self._env.physics), edit) if edit else None
        self._cameras = {id(each): _camera(each, domain) for each in (self._env.physics, self._changed) if each}
        self._onset = onset
        self.physics = self._env.physics
        limits = self._env.action_spec()
        self.action_space = gym.spaces.Box(limits.minimum.astype(np.float32), limits.maximum.astype(np.float32))
        self.observation_space = gym.spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        if self.domain == "cartpole":
            self._env.task.random.seed(self.np_random.integers(2**32))
            self._env.reset()
        else:
            stand_up(self._env.physics, self.np_random)
        self.physics, self.row = self._env.physics, 0
        return self._draw(), {"novel": False}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self.row += 1
        if self._changed and self.row == self._onset:
            with self._changed.reset_context():
                self._changed.set_state(self.physics.get_state())
            _lift_clear_of_floor(self._changed)
            self.physics = self._changed
        self.physics.set_control(action)
        info = {"novel": self.physics is self._changed}
        try:
            self.physics.step(self.substeps)
        except PhysicsError:
            # MuJoCo resets a simulation that has diverged. The episode ends, since that jump is not the novelty.
            return self._image, 0.0, False, True, info
        reward = _ACTION_REPEAT * float(self._env.task.get_reward(self.physics))
        return self._draw(), reward, False, self.row >= _EPISODE_STEPS, info

    def _draw(self) -> Array:
        self._image: Array = np.array(self._cameras[id(self.physics)].render())
        return self._image

    def close(self) -> None:
        self._cameras.clear()
        for physics in filter(None, (self._env.physics, self._changed)):
            physics.free()
