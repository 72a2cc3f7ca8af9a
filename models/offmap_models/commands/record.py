import logging
import secrets
from pathlib import Path

import click

from offmap_models.commands.options import Positive

logger = logging.getLogger(__name__)
_LONG_EPISODE = 30_000


def _names(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[str]]:
    parts = [text.split("=", 1) if "=" in text else ["state", text] for text in texts]
    names = {key.strip(): [name.strip() for name in listed.split(",")] for key, listed in parts}
    if len(names) < len(texts):
        raise click.BadParameter("give each key's names once")
    return names


@click.command()
@click.argument("env_name", metavar="ENV")
@click.option(
    "--policy", default="random", help="random, a shipped policy, or module:callable (observation -> action)."
)
@click.option("--episodes", type=click.IntRange(1), default=400, help="How many episodes to record.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="Folder to add them to.")
@click.option("--max-steps", type=click.IntRange(1), help="Cut episodes off after this many steps.")
@click.option("--seed", type=click.IntRange(0), help="Repeat a recording. By default every run differs.")
@click.option(
    "--names",
    multiple=True,
    callback=_names,
    metavar="[KEY=]A,B,...",
    help="Name the features, so that halts can. KEY is an observation key or `action`, and may be left out for a "
    "bare observation. Repeat it for each key.",
)
@click.option("--rate", type=Positive(), metavar="HZ", help="Steps a second, so that budgets can be given in time.")
def record(
    env_name: str,
    policy: str,
    episodes: int,
    out: Path,
    max_steps: int | None,
    seed: int | None,
    names: dict[str, list[str]],
    rate: float | None,
) -> None:
    """Log episodes of a policy. ENV is a gymnasium id, a shipped task or module:factory."""
    import numpy as np

    from offmap.envs.recorder import Recorded
    from offmap_models.common.progress import tracked
    from offmap_models.drills.playing import play
    from offmap_models.lab.catalog import make_env, make_policy

    # Spawned seeds, so that --seed 0 and --seed 1 share no episode.
    sequence = np.random.SeedSequence(secrets.randbits(64) if seed is None else seed)
    policy_seed, *episode_seeds = sequence.generate_state(episodes + 1).tolist()
    env = make_env(env_name)
    act = make_policy(policy, env, policy_seed)
    steps = 0
    with Recorded(env, out, names=names or None, rate=rate) as recorded:
        for episode_seed in tracked(episode_seeds, "recording"):
            for row, _ in enumerate(play(recorded, act, episode_seed, max_steps)):
                if row == _LONG_EPISODE and max_steps is None:
                    logger.warning("an episode has lasted %d steps: if %s never ends, use --max-steps", row, env_name)
            steps += row
    click.echo(f"recorded {episodes} episodes, {steps} steps, in {out}")
