"""Delivering a mapping's stop command through rclpy."""

import time
from importlib import import_module
from typing import Any

from offmap.errors import InputError
from offmap.robots.mapping import Stop, TopicMapping
from offmap.robots.messages import TWIST_TYPES

_ANSWER_SECONDS = 0.5
_NO_STOP = "the mapping needs a `stop`, since zeros stop only a robot with a single Twist command"


def interface(name: str) -> Any:
    """The class of a message or service type, such as `sensor_msgs/msg/Imu`."""
    try:
        package, kind, short = name.split("/")
        if kind in ("msg", "srv"):
            return getattr(import_module(f"{package}.{kind}"), short)
    except (ImportError, AttributeError, ValueError):
        pass
    raise InputError(f"the type {name} is unknown here: source the workspace that builds it")


def _filled(message: Any, values: dict[str, Any]) -> Any:
    for name, value in values.items():
        try:
            current = getattr(message, name)
            if isinstance(value, dict):
                value = _filled(current, value)
            elif isinstance(current, float):
                value = float(value)
            elif isinstance(value, list) and getattr(current, "typecode", "") in ("f", "d"):
                value = [float(item) for item in value]
            setattr(message, name, value)
        except (AttributeError, AssertionError, TypeError, ValueError) as error:
            raise InputError(f'the stop message cannot take "{name}": {error}') from error
    return message


class Stopper:
    """With no `stop` in the mapping, a velocity command is stopped with zeros on its own topic."""

    def __init__(self, node: Any, mapping: TopicMapping) -> None:
        self._node, self._mapping = node, mapping
        if mapping.stop is None and len(mapping.actions) != 1:
            raise InputError(_NO_STOP)
        self._stop = mapping.stop or Stop(topic=mapping.actions[0].topic)
        self.name = "/" + name.strip("/") if (name := self._stop.topic or self._stop.service) else None
        self._sender: Any = None
        self._message: Any = None
        self._calls: list[Any] = []
        self._called_at = 0.0

    @property
    def found(self) -> bool:
        return self.name is None or self._sender is not None

    def discover(self) -> None:
        """Raises `InputError` if the message does not suit the type that it finds."""
        node, stop = self._node, self._stop
        listed = node.get_service_names_and_types() if stop.service else node.get_topic_names_and_types()
        if not (types := dict(listed).get(self.name)):
            return
        kind = interface(types[0])
        if stop.service:
            self._message = _filled(kind.Request(), stop.message or {})
            self._sender = node.create_client(kind, self.name)
            return
        if self._mapping.stop is None and types[0] not in TWIST_TYPES:
            raise InputError(_NO_STOP)
        if stop.message is None and types[0] not in TWIST_TYPES:
            raise InputError(f"the mapping's stop needs a `message`, since an empty {types[0]} may not stop the robot")
        self._message = _filled(kind(), stop.message or {})
        self._sender = node.create_publisher(kind, self.name, 10)

    def send(self) -> bool:
        """Call it again and again during a halt. Returns whether the robot has been told to stop."""
        if self._sender is None:
            return self.found
        if self._stop.service:
            return self._request()
        if hasattr(self._message, "header"):
            self._message.header.stamp = self._node.get_clock().now().to_msg()
        self._sender.publish(self._message)
        # The node itself listens to the action's topic.
        return bool(self._sender.get_subscription_count() > (self.name in self._mapping.topics))

    def forget(self) -> None:
        """The halt is over."""
        for call in self._calls:
            self._sender.remove_pending_request(call)
        self._calls = []

    def _request(self) -> bool:
        """A refusal is asked again at once. A slow answer still counts after the service was asked again."""
        answers = [call.result() for call in self._calls if call.done()]
        if any(all(getattr(answer, flag, True) for flag in ("success", "ok")) for answer in answers):
            return True
        self._calls = [call for call in self._calls if not call.done()]
        patience = _ANSWER_SECONDS * 2 ** len(self._calls) if self._calls else 0
        if time.monotonic() - self._called_at >= patience and self._sender.service_is_ready():
            self._calls.append(self._sender.call_async(self._message))
            self._called_at = time.monotonic()
        return False
