"""The rclpy node: it carries messages to the supervisor, and the supervisor's status to the robot."""

import logging
import math
import time
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from std_msgs.msg import Bool, Empty
from std_srvs.srv import Trigger

from offmap.robots.mapping import TopicMapping
from offmap.robots.stopping import Stopper, interface
from offmap.robots.supervisor import Connect, Status, Supervisor
from offmap.robots.topics import MessageType

log = logging.getLogger("offmap")

_HEARTBEAT_SECONDS = 0.1
_DIAGNOSTICS_SECONDS = 1.0
_LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
# A best-effort subscription matches reliable publishers too.
_SENSOR = QoSProfile(depth=20, reliability=ReliabilityPolicy.BEST_EFFORT)
_LEVELS = {"running": DiagnosticStatus.OK, "ready": DiagnosticStatus.OK, "halted": DiagnosticStatus.ERROR}


class MonitorNode:
    """Publishes `~/halted`, `~/heartbeat` and `/diagnostics`, and serves `~/restart`. Spin `node` in one thread."""

    def __init__(
        self, mapping: TopicMapping, agent: str, connect: Connect, start_timeout: float, max_lag: float
    ) -> None:
        self.node = node = Node("offmap")
        self._mapping, self._agent = mapping, agent
        self._simulated = bool(node.get_parameter("use_sim_time").value)
        self._lock = node.create_publisher(Bool, "~/halted", _LATCHED)
        self._heartbeat = node.create_publisher(Empty, "~/heartbeat", 1)
        self._diagnostics = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._stopper = Stopper(node, mapping)
        self._reported: tuple[Status | None, float] = (None, -math.inf)
        node.create_service(Trigger, "~/restart", self._restart)
        # The heartbeat must go on while a simulator's clock is paused.
        steady = Clock(clock_type=ClockType.STEADY_TIME)
        node.create_timer(_HEARTBEAT_SECONDS, self._beat, clock=steady)
        node.create_timer(min(0.02, 0.25 / mapping.rate), self._advance, clock=steady)
        wake = node.create_guard_condition(self._publish).trigger
        self.supervisor = Supervisor(mapping, connect, wake, start_timeout, max_lag)

    def close(self) -> None:
        """Nothing watches the robot any more, so it is left locked, and told to stop if it was moving."""
        self._lock.publish(Bool(data=True))
        if self.supervisor.status.state in ("running", "warning"):
            self._stopper.send()
        self.supervisor.close()
        self.node.destroy_node()

    def _now(self) -> float:
        """The wall clock is no use, since it may be set while the robot runs."""
        return float(self.node.get_clock().now().nanoseconds / 1e9) if self._simulated else time.monotonic()

    def _receive(self, topic: str, content: bytes) -> None:
        # A simulator's time is 0 until the first message on /clock.
        if (now := self._now()) or not self._simulated:
            self.supervisor.receive(topic, now, content)

    def _advance(self) -> None:
        self.supervisor.advance(self._now())
        if self.supervisor.status.state != (self._reported[0] and self._reported[0].state):
            self._publish()

    def _beat(self) -> None:
        if not self._stopper.found:
            self._stopper.discover()
            self.supervisor.missing = None if self._stopper.found else self._stopper.name
        if unseen := [topic for topic in self._mapping.topics if topic not in self.supervisor.types]:
            listed = dict(self.node.get_topic_names_and_types())
            for topic in filter(listed.get, unseen):
                self._subscribe(topic, listed[topic][0])
        self._heartbeat.publish(Empty())
        self._publish()

    def _subscribe(self, topic: str, type_name: str) -> None:
        publishers = self.node.get_publishers_info_by_topic(topic)
        # A topic's publisher knows its type best, if a subscriber disagrees.
        type_name = publishers[0].topic_type if publishers else type_name
        kind = interface(type_name)
        sources = [source for source in self._mapping.observations.values() if source.topic == topic]
        # A topic that may be silent for ever may also have been published once, before the node started.
        if (latched := any(source.timeout == math.inf for source in sources)) and not publishers:
            return
        latched &= all(each.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL for each in publishers)
        qos = _LATCHED if latched else _SENSOR
        self.node.create_subscription(kind, topic, lambda raw: self._receive(topic, raw), qos, raw=True)
        self.supervisor.types[topic] = MessageType(type_name, lambda raw: deserialize_message(raw, kind))

    def _publish(self) -> None:
        status = self.supervisor.status
        self._lock.publish(Bool(data=status.locked))
        if status.state != "halted":
            self._stopper.forget()
        elif self._stopper.send():
            self.supervisor.stopped.set()
        before, reported_at = self._reported
        if status != before or time.monotonic() - reported_at > _DIAGNOSTICS_SECONDS:
            self._reported = (status, time.monotonic())
            self._diagnostics.publish(self._report(status))
        if before is None or (status.locked, status.state == "ready") != (before.locked, before.state == "ready"):
            log.info("%s: %s", status.state, status.text)

    def _report(self, status: Status) -> Any:
        verdict = self.supervisor.verdict
        stopped = self.supervisor.stopped.is_set() if status.state == "halted" else None
        values = {"state": status.state, "halt_id": status.halt_id, "stop_delivered": stopped}
        values |= {name: getattr(verdict, name, None) for name in ("step", "cusum", "threshold")}
        entry = DiagnosticStatus(
            level=_LEVELS.get(status.state, DiagnosticStatus.WARN),
            name=f"{self.node.get_name()}: monitor",
            message=status.text,
            hardware_id=self._agent,
            values=[KeyValue(key=name, value=str(value)) for name, value in values.items() if value is not None],
        )
        report = DiagnosticArray(status=[entry])
        report.header.stamp = self.node.get_clock().now().to_msg()
        return report

    def _restart(self, request: Any, response: Any) -> Any:
        response.success, response.message = self.supervisor.restart()
        self._publish()
        return response
