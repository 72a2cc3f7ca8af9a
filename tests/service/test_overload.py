"""The service in this process, where a detector can be made to stall or fail."""

import asyncio
import threading
from contextlib import asynccontextmanager

import httpx
import numpy as np
import pytest

from offmap import InputError
from offmap.protocol.history import Entry, StepHistory
from offmap_models.loading.open_model import open_model
from offmap_models.monitoring import agent_state as machine
from offmap_models.monitoring.detector import Detector
from offmap_service.agents import registry
from offmap_service.replica import gauges
from offmap_service.replica.service import Service
from offmap_service.replica.throttle import Throttle
from offmap_service.server.app import create_app
from offmap_service.settings import Settings
from offmap_service.steps import batcher
from tests.agents import episode
from tests.servers import fill_store

POISON = 13.0


class Troubled(Detector):
    """Waits for `gate`, and fails on any batch that holds the poison."""

    def __init__(self, *arguments, **keywords):
        self.gate, self.entered, self.batches = threading.Event(), threading.Event(), []
        self.gate.set()
        super().__init__(*arguments, **keywords)
        # Only a model's own Python can stall, and that is never run on the event loop.
        self.scorer.engine.name = "eager"

    def step(self, states, steps, rows):
        self.entered.set()
        self.thread = threading.current_thread()
        assert self.gate.wait(60)
        self.batches.append(len(rows))
        if (steps["observation"]["state"] == POISON).any():
            raise RuntimeError("out of\nmemory")
        return super().step(states, steps, rows)


@asynccontextmanager
async def running(toy, tmp_path, **settings):
    service = Service([str(toy.model)], Settings(store=str(tmp_path / "halts.db"), **settings), Troubled)
    transport = httpx.ASGITransport(create_app(service))
    async with service.running(), httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:

        async def step(agent, value=0.0, first=True):
            body = {"observation": [value, 0, 0], "action": 0, "first": first, "max_gap": None}
            return await http.post(f"/v1/agents/{agent}/steps", json=body)

        yield service, http, step


@pytest.mark.parametrize(
    ("engine", "seconds", "on_loop"), [("onnx", 60, True), ("onnx", 0, False), ("eager", 60, False)]
)
def test_only_a_quick_fused_model_is_scored_on_the_event_loop(toy, tmp_path, monkeypatch, engine, seconds, on_loop):
    monkeypatch.setattr(batcher, "_QUICK_SECONDS", seconds)

    async def scenario():
        async with running(toy, tmp_path) as (service, _, step):
            detector = service.served_models.find(None).current.first_detector
            detector.scorer.engine.name = engine
            verdicts = [(await step("alone")).json() for _ in range(2)]
            assert (detector.thread is threading.current_thread()) == on_loop
            together = await asyncio.gather(*(step(f"a{n}") for n in range(4)))
            assert [each.json()["kl"] for each in together] == pytest.approx([verdicts[1]["kl"]] * 4, rel=1e-3)
            assert service.batcher.depth == 0

    asyncio.run(scenario())


def test_waiting_steps_share_a_batch_and_neither_failure_nor_overload_passes_for_normal(toy, tmp_path):
    async def scenario():
        async with running(toy, tmp_path, max_queue=5) as (service, http, step):
            detector = service.served_models.find(None).current.first_detector
            await step("late")
            detector.gate.clear(), detector.entered.clear(), detector.batches.clear()
            waiting = [asyncio.create_task(step("first"))]
            await asyncio.to_thread(detector.entered.wait)
            waiting += [asyncio.create_task(step(f"a{n}", POISON * (n == 2))) for n in range(4)]
            while service.batcher.depth < 5:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            refused = await step("late", first=False)
            detector.gate.set()
            verdicts = [response.json() for response in await asyncio.gather(*waiting)]
            return refused, verdicts, detector.batches, (await http.get("/metrics")).text

    refused, verdicts, batches, metrics = asyncio.run(scenario())
    assert refused.status_code == 503 and refused.json()["halted"] and "overloaded" in refused.json()["detail"]
    assert batches[:2] == [1, 4]
    assert [verdict["cause"] for verdict in verdicts] == [None, None, None, "invalid", None]
    assert verdicts[3]["reason"] == "scoring failed: RuntimeError: out of memory"
    for reason in ("overload", "failed"):
        assert f'offmap_unscored_steps_total{{reason="{reason}"}} 1.0' in metrics


def test_short_lived_ids_leave_agents_histories_and_metrics_bounded(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "DISPLACE_SECONDS", 0)
    monkeypatch.setattr(registry, "_HISTORY_BYTES", 200_000)
    monkeypatch.setattr(gauges, "MAX_AGENT_SERIES", 20)

    async def scenario():
        async with running(toy, tmp_path, max_agents=50) as (service, http, step):
            assert (await step("halted", 1e9)).json()["halted"]
            for number in range(300):
                assert (await step(f"short-{number}")).is_success
                assert (await step("steady", first=number == 0)).is_success
            sessions = service.registry.sessions
            assert len(sessions) == 50 and "halted" not in sessions and len(sessions["steady"].history.entries) == 64
            assert 0 < sum(session.history is not None for session in sessions.values()) < 30
            assert (await step("halted")).json()["halted"]
            metrics = (await http.get("/metrics")).text
            assert metrics.count("offmap_agent_halted{") == 20 and 'offmap_agent_halted{agent="halted"' in metrics

    asyncio.run(scenario())


def test_agents_are_served_while_thousands_of_halts_are_listed(toy, tmp_path):
    fill_store(tmp_path / "halts.db", 2000, active=2000)

    async def scenario():
        async with running(toy, tmp_path) as (service, http, _):
            described, of_ids, between_turns = [], service.halt_views.of_ids, []
            service.halt_views.of_ids = lambda ids: described.extend(ids) or of_ids(ids)
            listing = asyncio.create_task(http.get("/v1/halts"))
            while not listing.done():
                await asyncio.sleep(0)
                between_turns.append(len(described))
                described.clear()
            assert len(listing.result().json()) == sum(between_turns) == 2000 and max(between_turns) <= 500

    asyncio.run(scenario())


def test_a_draining_service_is_unready_but_serves_its_agents(toy, tmp_path):
    async def scenario():
        async with running(toy, tmp_path, drain_seconds=0) as (service, http, step):
            await step("old")
            await service.drain()
            answers = [await http.get("/readyz"), await step("new"), await step("old", first=False)]
            assert [answer.status_code for answer in answers] == [503, 503, 200]

    asyncio.run(scenario())


@pytest.mark.parametrize("state_bytes_per_step", [16 << 10, 20])
def test_a_restore_is_exact_at_every_step_however_rare_the_checkpoints(toy, monkeypatch, state_bytes_per_step):
    monkeypatch.setattr(machine, "_STATE_BYTES_PER_STEP", state_bytes_per_step)
    detector, tape = Detector(open_model(toy.model)), StepHistory("model")
    position = machine.start(detector)
    for action, observation in episode(80):
        entry = Entry(position.step, 0.0, detector.model.spaces.pack(observation, action).tobytes())
        [outcome] = machine.score([(position, entry.data)])
        tape.entries.append(entry)
        tape.note(entry, position.reply(outcome), detector.digest)
        position = position.after(outcome)
        request = tape.restore(detector.digest, position.step)
        assert machine.restore(detector, request) == (position, [])
    request.excerpt.state = np.full_like(detector.initial_state(), np.nan).tobytes()
    with pytest.raises(InputError, match="NaN"):
        machine.restore(detector, request)


def test_only_a_run_of_large_refusals_is_slowed():
    pacer = Throttle()
    pauses = [pacer.pause(400_000) for _ in range(6)]
    assert pauses[:2] == [0, 0] and pauses[-1] == pytest.approx(3.2) and pacer.pause(100) < 0.001
