"""A MuJoCo arm with a camera and a scripted policy that carries a block to a tray. The grasp holds by friction."""

import os
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array

os.environ.setdefault("MUJOCO_GL", "egl")
import mujoco

RATE = 10
FAILURES = ("slips", "missing", "moved")
_LINK = 0.22
_TRAY = np.array([0.26, 0.17])
_SCENE = f"""
<mujoco>
  <option timestep="0.002" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <visual><quality offsamples="0" numslices="12" numstacks="6"/><headlight ambient=".35 .35 .35"/></visual>
  <asset>
    <texture name="wood" type="2d" builtin="checker" rgb1=".72 .58 .44" rgb2=".66 .53 .4" mark="random"
             markrgb=".5 .4 .3" random=".05" width="64" height="64"/>
    <material name="wood" texture="wood" texrepeat="4 4"/>
  </asset>
  <default><joint damping="2" armature=".05"/><geom contype="0" conaffinity="0" rgba=".8 .8 .85 1"/></default>
  <worldbody>
    <light pos=".5 -.3 1" dir="-.3 .3 -1" castshadow="false"/>
    <camera name="front" pos=".68 0 .3" xyaxes="0 1 0 -.55 0 .83" fovy="50"/>
    <geom type="plane" size="1 1 1" material="wood" rgba="1 1 1 1" conaffinity="1"/>
    <geom type="box" pos="{_TRAY[0]} {_TRAY[1]} 0" size=".06 .06 .001" rgba=".2 .3 .6 1"/>
    <geom type="cylinder" pos="0 0 .14" size=".035 .14" rgba=".3 .3 .3 1"/>
    <body pos="0 0 .28" gravcomp="1">
      <joint name="shoulder" axis="0 0 1"/><geom type="capsule" fromto="0 0 0 {_LINK} 0 0" size=".022"/>
      <body pos="{_LINK} 0 0" gravcomp="1">
        <joint name="elbow" axis="0 0 1"/><geom type="capsule" fromto="0 0 0 {_LINK} 0 0" size=".018"/>
        <body pos="{_LINK} 0 -.2" gravcomp="1">
          <joint name="lift" type="slide" axis="0 0 1" damping="30"/><joint name="wrist" axis="0 0 1"/>
          <geom type="capsule" fromto="0 0 0 0 0 .22" size=".009"/>
          <geom type="box" size=".015 .05 .008" rgba=".15 .15 .15 1"/>
          <body pos="0 .045 -.035">
            <joint name="left" type="slide" axis="0 -1 0" damping="15"/>
            <geom type="box" size=".014 .004 .03" rgba=".15 .15 .15 1" conaffinity="1" condim="4" friction="0.01"/>
          </body>
          <body pos="0 -.045 -.035">
            <joint name="right" type="slide" axis="0 1 0" damping="15"/>
            <geom type="box" size=".014 .004 .03" rgba=".15 .15 .15 1" conaffinity="1" condim="4" friction="0.01"/>
          </body>
        </body>
      </body>
    </body>
    <body name="block">
      <joint name="block" type="free" damping="0" armature="0"/>
      <geom name="block" type="box" size=".02 .02 .025" mass=".08" rgba=".8 .25 .15 1" contype="1" friction="1"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="shoulder" kp="120" kv="6"/><position joint="elbow" kp="80" kv="3"/>
    <position joint="lift" kp="900"/><position joint="wrist" kp="40"/>
    <position joint="left" kp="300"/><position joint="right" kp="300"/>
  </actuator>
</mujoco>
"""


class Played(NamedTuple):
    """Row t holds an observation and the command that led to it."""

    frames: Array
    joints: Array
    actions: Array
    onset: int
    delivered: bool


def _joint_targets(x: float, y: float, lift: float, grip: float) -> Array:
    elbow = 2 * np.arccos(np.hypot(x, y) / (2 * _LINK))
    shoulder = np.arctan2(y, x) - elbow / 2
    return np.array([shoulder, elbow, lift, -shoulder - elbow, grip, grip])


def _plan(block: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """The commands, and where each phase ends: reach, descend, grip, lift, carry, lower, release, rise."""
    start, tray = rng.uniform((0.24, -0.04), (0.3, 0.04)), _TRAY + rng.uniform(-0.015, 0.015, 2)
    stops = [(start, 0.1, 0), (block, 0.1, 0), (block, -0.005, 0), (block, -0.005, 0.04), (block, 0.1, 0.04)]
    stops += [(tray, 0.1, 0.04), (tray, 0, 0.04), (tray, 0, 0), (tray, 0.1, 0)]
    ends = np.cumsum([0, *np.array([1.2, 0.8, 0.5, 0.8, 1.4, 0.8, 0.4, 0.6]) * rng.uniform(0.85, 1.2, 8) * RATE])
    points = np.array([(*place, lift, grip) for place, lift, grip in stops])
    path = np.stack([np.interp(np.arange(int(ends[-1]) + 1), ends, column) for column in points.T], 1)
    return np.array([_joint_targets(*point) for point in path]), ends.astype(int)


class Arm:
    def __init__(self) -> None:
        self._model = mujoco.MjModel.from_xml_string(_SCENE)
        self._renderer = mujoco.Renderer(self._model, 128, 160)

    def close(self) -> None:
        self._renderer.close()

    def play(self, seed: int, failure: str | None = None) -> Played:
        """The policy is told once where the block should be. The light differs by up to 15% between episodes."""
        rng, model, data = np.random.default_rng(seed), self._model, mujoco.MjData(self._model)
        block, light = rng.uniform((0.24, -0.18), (0.36, -0.04)), rng.uniform(0.85, 1.15)
        commands, ends = _plan(block + rng.normal(0, 0.002, 2), rng)
        onsets = {"slips": rng.integers(ends[4] - 2, ends[4] + 6), "moved": rng.integers(ends[1] - 4, ends[1])}
        onset, side = int(onsets.get(failure or "", 0)), rng.choice([-1, 1])
        data.qpos[:6], data.qpos[6:9] = commands[0], (*block, 0.025) if failure != "missing" else (-0.9, 0.9, 0.025)
        model.geom("block").friction[0] = 1
        frames, joints = [], []
        for row, command in enumerate(commands):
            if failure == "slips" and row == onset:
                model.geom("block").friction[0] = 0.02
            if failure == "slips" and row == onset + 4:
                model.geom("block").friction[0] = 1
            data.ctrl[:] = command
            for _ in range(round(1 / RATE / model.opt.timestep)):
                if failure == "moved" and onset <= row < onset + 4:
                    data.qpos[6:8] += np.array([0.15, 0.1 * side]) * model.opt.timestep
                mujoco.mj_step(model, data)
            self._renderer.update_scene(data, "front")
            frame = self._renderer.render() * light + rng.normal(0, 1.5, (128, 160, 1))
            frames.append(frame.round().clip(0, 255).astype(np.uint8))
            joints.append(data.qpos[:6] + rng.normal(0, 2e-4, 6))
        delivered = bool(np.abs(data.qpos[6:8] - _TRAY).max() < 0.04)
        return Played(np.stack(frames), np.array(joints, np.float32), commands.astype(np.float32), onset, delivered)
