"""The services that offmap's is compared with: `python -m benchmarks.speed.peers KIND MODEL PORT`."""

import base64
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import litserve
import numpy as np
import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.speed.load import HOST
from benchmarks.speed.plain import PlainScorer
from offmap.spaces import Array, Steps
from offmap_models.engines.selection import open_engine
from offmap_models.loading.open_model import open_model
from offmap_models.monitoring.detector import Decisions, Detector
from offmap_service.server import run
from offmap_service.settings import Settings


class _JsonStep(BaseModel):
    agent: str
    observation: list[Any]
    action: int | None


def serve_plain(model: str, port: int) -> None:
    """FastAPI, JSON and eager PyTorch."""
    torch.set_num_threads(1)
    app, scorer = FastAPI(), PlainScorer(open_model(model))

    @app.post("/predict")
    def predict(step: _JsonStep) -> dict[str, float]:
        return scorer.step(step.agent, np.array(step.observation, np.uint8), step.action)

    app.get("/health")(lambda: "ok")
    uvicorn.run(app, host=HOST, port=port, log_level="error", timeout_keep_alive=120)


class _Batched(litserve.LitAPI):
    """LitServe with packed steps and offmap's graph in eager PyTorch: every optimisation but ONNX Runtime."""

    def __init__(self, model: str) -> None:
        super().__init__(max_batch_size=64, batch_timeout=0.001)
        self._model = model

    def setup(self, device: str) -> None:
        model = open_model(self._model)
        torch.set_num_threads(1 if model.name == "doorkey" else 2)
        self._detector = Detector(model, engine=open_engine(model, 0, fused=False))
        self._states: dict[str, Array] = {}

    def decode_request(self, request: dict[str, Any]) -> dict[str, Any]:
        return request

    def predict(self, requests: list[dict[str, Any]]) -> list[dict[str, float]]:
        detector, agents = self._detector, [request["agent"] for request in requests]
        steps = np.frombuffer(b"".join(base64.b64decode(request["step"]) for request in requests), detector.dtype)
        states = np.stack([self._states.get(agent, detector.initial_state()) for agent in agents])
        decisions = detector.step(states, steps, np.array([request["row"] for request in requests]))
        self._states.update(zip(agents, decisions.states, strict=True))
        return [dict(zip(detector.names, scores, strict=True)) for scores in decisions.scores.tolist()]


def serve_litserve(model: str, port: int) -> None:
    lit = litserve.LitServer(_Batched(model), accelerator="cpu", timeout=120, fast_queue=True)
    lit.run(host=HOST, port=port, log_level="error", generate_client_file=False, pretty_logs=False)


class _Idle(Detector):
    def step(self, states: Array, steps: Steps, rows: Array) -> Decisions:
        no = np.zeros(len(rows), bool)
        return Decisions(states, np.zeros((len(rows), len(self.names)), np.float32), np.zeros(len(rows)), no, no)


def serve_empty(model: str, port: int) -> None:
    """offmap's own server, with a scorer that does nothing."""
    with TemporaryDirectory() as folder:
        run.serve([model], Settings.read(port=port, store=str(Path(folder, "halts.db")), drain_seconds=0), _Idle)


if __name__ == "__main__":
    {"plain": serve_plain, "litserve": serve_litserve, "empty": serve_empty}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
