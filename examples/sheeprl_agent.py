"""A sheeprl DreamerV3 agent on Pendulum that sends its own h_t. RUN is the folder that sheeprl wrote.

offmap import RUN --out pendulum
python sheeprl_agent.py record RUN --out logs
offmap calibrate pendulum logs --out pendulum
offmap serve pendulum &
python sheeprl_agent.py act RUN --gravity 15
"""

from pathlib import Path
from typing import Any

import click
import gymnasium as gym
import numpy as np
import torch
import yaml
from lightning import Fabric
from sheeprl.algos.dreamer_v3.agent import build_agent
from sheeprl.utils.utils import dotdict

import offmap
from offmap_models.importers.checkpoints import find_checkpoint, read_checkpoint

STEPS = 40
ONSET = 20


class Agent:
    """sheeprl's player computes h_t while it chooses a_t, so its choice is made first and waits for the verdict."""

    def __init__(self, run: Path, env: gym.Env[Any, Any]) -> None:
        config = dotdict(yaml.safe_load((run / "config.yaml").read_text()))
        (self._key,) = config.algo.mlp_keys.encoder
        config.env.num_envs = 1
        state, space = read_checkpoint(find_checkpoint(run)), gym.spaces.Dict({self._key: env.observation_space})
        fabric = Fabric(accelerator="cpu", devices=1)
        *_, self._player = build_agent(fabric, [1], True, config, space, state["world_model"], state["actor"])
        self.torque = np.zeros(1, np.float32)

    @torch.no_grad()
    def see(self, observation: np.ndarray, action: np.ndarray | None) -> np.ndarray:
        """Returns h_t. `action` led to `observation`, and is None after a reset."""
        if action is None:
            self._player.init_states()
        (choice,) = self._player.get_actions({self._key: torch.tensor(observation)[None, None]})
        # sheeprl acts in -1..1, and offmap takes actions as the environment does.
        self.torque = 2 * choice[0, 0].numpy().clip(-1, 1)
        return self._player.recurrent_state[0, 0].numpy()


@click.group()
def main() -> None:
    torch.manual_seed(0)


@main.command()
@click.argument("run", type=click.Path(exists=True, path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path))
@click.option("--episodes", default=200)
def record(run: Path, out: Path, episodes: int) -> None:
    """Log nominal episodes, with h."""
    pendulum = gym.make("Pendulum-v1", max_episode_steps=STEPS)
    agent = Agent(run, pendulum)
    with offmap.Recorded(pendulum, out, h=agent.see) as env:
        for seed in range(episodes):
            env.reset(seed=seed)
            for _ in range(STEPS):
                env.step(agent.torque)


@main.command()
@click.argument("run", type=click.Path(exists=True, path_type=Path))
@click.option("--url", default="http://127.0.0.1:8470")
@click.option("--gravity", default=10.0, help=f"From step {ONSET} on. It is 10 until then.")
@click.option("--timeout", default=1.0, help="Seconds to wait for a verdict.")
def act(run: Path, url: str, gravity: float, timeout: float) -> None:
    """Play one episode under the monitor."""
    pendulum = gym.make("Pendulum-v1", max_episode_steps=STEPS)
    agent = Agent(run, pendulum)

    def stop(verdict: offmap.Verdict) -> None:
        click.echo(f"halted at step {verdict.step}: {verdict.cause}")

    with offmap.Monitored(pendulum, url, agent="pendulum", h=agent.see, on_halt=stop, timeout=timeout) as env:
        env.reset(seed=1_000_001)
        for step in range(1, STEPS + 1):
            pendulum.unwrapped.g = gravity if step >= ONSET else 10.0
            if env.step(agent.torque)[-1]["offmap"]["halted"]:
                return
    click.echo(f"finished {STEPS} steps")


if __name__ == "__main__":
    main()
