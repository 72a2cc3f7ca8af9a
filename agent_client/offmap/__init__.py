"""Halts a deployed RL agent when its world stops behaving as its world model predicts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from offmap.errors import InputError, OffmapError

if TYPE_CHECKING:
    from offmap.client.async_monitor import AsyncMonitor, connect_async
    from offmap.client.monitor import Monitor, connect
    from offmap.envs.recorder import Recorded, Recorder
    from offmap.envs.vector import VectorMonitored
    from offmap.envs.wrapper import Monitored
    from offmap.protocol.verdict import Halted, Verdict
    from offmap.robots.lerobot import MonitoredRobot

__all__ = [
    "AsyncMonitor",
    "Halted",
    "InputError",
    "Monitor",
    "Monitored",
    "MonitoredRobot",
    "OffmapError",
    "Recorded",
    "Recorder",
    "VectorMonitored",
    "Verdict",
    "connect",
    "connect_async",
]

# Loaded on first use, so that the command and other importers do not wait for gymnasium or asyncio.
_MODULES = {
    "AsyncMonitor": "client.async_monitor",
    "Halted": "protocol.verdict",
    "Monitor": "client.monitor",
    "Monitored": "envs.wrapper",
    "MonitoredRobot": "robots.lerobot",
    "Recorded": "envs.recorder",
    "Recorder": "envs.recorder",
    "VectorMonitored": "envs.vector",
    "Verdict": "protocol.verdict",
    "connect": "client.monitor",
    "connect_async": "client.async_monitor",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'offmap' has no attribute {name!r}")
    return getattr(import_module(f"offmap.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
