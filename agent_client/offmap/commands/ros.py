import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from offmap.client.address import DEFAULT_URL
from offmap.errors import InputError

_SECONDS = click.FloatRange(0, 86_400, min_open=True)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("mapping_path", metavar="MAPPING", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("ros_args", metavar="[--ros-args ...]", nargs=-1, type=click.UNPROCESSED)
@click.option("--agent", default="robot", help="The id under which the robot is halted and cleared.")
@click.option("--url", default=DEFAULT_URL, envvar="OFFMAP_URL", show_envvar=True, help="The service.")
@click.option("--model", help="Which of the service's models to use, if there are several.")
@click.option("--shadow", is_flag=True, help="Report novelty on /diagnostics, and do not halt for it.")
@click.option("--timeout", type=_SECONDS, default=1.0, help="Halt if scoring falls this many seconds behind.")
@click.option("--start-timeout", type=_SECONDS, default=10.0, help="Halt if a topic has not appeared by then.")
def ros(mapping_path: Path, ros_args: tuple[str, ...], agent: str, start_timeout: float, **options: Any) -> None:
    """Monitor a ROS 2 robot's topics, and stop it on a halt. MAPPING is the file that its bags were read with."""
    from offmap.client.monitor import Monitor, connect
    from offmap.robots.mapping import read_mapping

    if ros_args[:1] not in ((), ("--ros-args",)):
        raise click.UsageError(f"{ros_args[0]} is no option of this command, and ROS's own go after --ros-args")
    mapping = read_mapping(mapping_path)
    try:
        import rclpy
        from rclpy.signals import SignalHandlerOptions

        from offmap.robots.node import MonitorNode
    except ImportError as error:
        raise InputError(f"this needs ROS 2: source its setup.bash, and use its Python ({error})") from error

    def open_monitor(on_halt: Callable[..., None]) -> Monitor:
        return connect(agent=agent, on_halt=on_halt, **options)

    logging.getLogger("offmap").setLevel(logging.INFO)
    try:
        # rclpy's own handlers would shut ROS down before the lock could be left set.
        rclpy.init(args=list(ros_args), signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise InputError(f"ROS 2 could not start: {error}") from error
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    node = MonitorNode(mapping, agent, open_monitor, start_timeout, options["timeout"])
    try:
        with suppress(KeyboardInterrupt):
            rclpy.spin(node.node)
    finally:
        node.close()
        rclpy.shutdown()
