"""The metrics that are read off the service's state at each scrape."""

import heapq
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from offmap.protocol.halt import Cause
from offmap_service.agents.session import Session, Status
from offmap_service.replica.service import Service

MAX_AGENT_SERIES = 200
_PEAK_SECONDS = 15.0
_URGENCY: tuple[Status, ...] = ("halted", "taken_over", "warning", "would_halt", "ok", "cleared", "silent")
_PER_AGENT = {
    "kl": "Surprise at the latest step, in nats.",
    "kl_bound": "The bound on kl at the latest step.",
    "pp_mare": "Prior-posterior reconstruction error at the latest step.",
    "cusum": "The halting statistic at the latest step.",
    "cusum_peak": "The highest cusum in the last 15 seconds or 200 steps, whichever is shorter.",
    "threshold": "The cusum above which the agent is halted.",
    "nearness": "From 0 for a nominal step to 1 for a halt.",
    "nearness_peak": "The highest nearness in the last minute.",
    "shadow": "1 while novelty does not halt the agent.",
    "halted": "1 while the agent may not act.",
    "idle_seconds": "Time since the agent's latest step.",
}


def _gauge(name: str, description: str, values: Mapping[tuple[str, ...], float], *labels: str) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"offmap_{name}", description, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


@dataclass(eq=False)
class Gauges(Collector):
    service: Service

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._replica()
        yield from self._halts()
        yield from self._agents()

    def _replica(self) -> Iterator[GaugeMetricFamily]:
        service = self.service
        yield _gauge("ready", "1 if new agents are admitted.", {(): service.not_ready is None})
        yield _gauge("store_up", "1 if the store can be read and written.", {(): not service.problem})
        yield _gauge("store_backlog", "Changes waiting to be written.", {(): len(service.store_sync.outbox)})
        yield _gauge("queue_depth", "Steps waiting to be scored.", {(): service.batcher.depth})
        yield _gauge("shadows", "Shadow modes set by operators.", {(): len(service.active_halts.shadows())})
        own = sum(session.shadow for session in service.registry.sessions.values())
        yield _gauge("agents_own_shadow", "Agents on this replica that asked for shadow mode.", {(): own})
        lost = sum(record.state == "lost" for record in service.fleet.records.values())
        yield _gauge("agents_lost", "Lost agents that nobody has dismissed, on all replicas.", {(): lost})
        models: dict[tuple[str, ...], float] = {
            (name, served.current.model.digest[:12], served.current.first_detector.rule or "none"): 1
            for name, served in service.served_models.served.items()
        }
        yield _gauge("model_info", 'Served models; the rule "none" halts nobody.', models, "model", "digest", "rule")

    def _halts(self) -> Iterator[GaugeMetricFamily]:
        halts = self.service.active_halts.active.values()
        causes = Counter(halt.cause for halt in halts)
        by_cause: dict[tuple[str, ...], float] = {(cause,): causes[cause] for cause in get_args(Cause)}
        yield _gauge("halts_active", "Halts in force, on all replicas.", by_cause, "cause")
        moving = len({agent for halt in halts for agent in self.service.confirmations.of(halt)[0]})
        yield _gauge("halts_unconfirmed", "Agent ids whose ordered stop is not confirmed.", {(): moving})

    def _agents(self) -> Iterator[GaugeMetricFamily]:
        silent = self.service.settings.silent_seconds
        statuses = {session: session.status(silent) for session in self.service.registry.sessions.values()}
        counts = Counter(statuses.values())
        by_status: dict[tuple[str, ...], float] = {(status,): counts[status] for status in _URGENCY}
        yield _gauge("agents", "Agents on this replica.", by_status, "status")
        shown = heapq.nsmallest(MAX_AGENT_SERIES, statuses, key=lambda session: _URGENCY.index(statuses[session]))
        readings = {(session.agent, session.served.name): self._readings(session) for session in shown}
        for name, description in _PER_AGENT.items():
            values: dict[tuple[str, ...], float] = {
                key: value for key, reading in readings.items() if (value := reading[name]) is not None
            }
            yield _gauge(f"agent_{name}", description, values, "agent", "model")

    def _readings(self, session: Session) -> dict[str, float | None]:
        since = time.time() - _PEAK_SECONDS
        trace = zip(session.traced("time"), session.traced("cusum"), strict=True)
        return vars(session.verdict()) | {
            "cusum_peak": max((cusum for when, cusum in trace if when > since and math.isfinite(cusum)), default=None),
            "idle_seconds": session.idle_seconds,
            "nearness": session.nearness,
            "nearness_peak": session.nearness_peak,
            "shadow": self.service.processor.in_shadow(session),
        }
