"""The models that the service offers, each under a name that stays when its model is swapped."""

import asyncio
import logging
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from offmap.errors import InputError, OffmapError
from offmap.protocol.messages import HISTORY_STEPS, VERSION, Source, Terms, Welcome
from offmap_models.loading.open_model import open_model
from offmap_models.monitoring.agent_state import score, start, terms_of
from offmap_models.monitoring.detector import Detector, detectors_by_source
from offmap_models.storage.model_folder import Model
from offmap_service.errors import Refused
from offmap_service.settings import Settings
from offmap_service.state.store_sync import StoreSync
from offmap_service.stores.events import Event, Swap

log = logging.getLogger("offmap")

_WARM_UP_SECONDS = 0.2
_LEAST_WARM_UP_STEPS = 8


@dataclass(eq=False)
class LoadedModel:
    """A model that is ready to judge."""

    model: Model
    detectors: dict[Source, Detector] = field(default_factory=dict)
    terms: dict[Source, Terms] = field(default_factory=dict)
    refused: dict[Source, str] = field(default_factory=dict)
    warm_up: int = HISTORY_STEPS
    """How many steps it can score again well within an agent's deadline."""

    @property
    def first_detector(self) -> Detector:
        return next(iter(self.detectors.values()))

    def detector(self, source: Source) -> Detector:
        if source not in self.detectors:
            raise InputError(self.refused[source])
        return self.detectors[source]

    def welcome(self, name: str, max_message: int) -> Welcome:
        return Welcome(VERSION, name, self.model.spaces, self.terms, self.refused, max_message)


def load(model: Model, rule: str | None, device: str, make_detector: Callable[..., Detector] = Detector) -> LoadedModel:
    detectors, refused = detectors_by_source(model, rule, device, make_detector)
    version = LoadedModel(
        model, detectors, {source: terms_of(detector) for source, detector in detectors.items()}, refused
    )
    affordable = int(_WARM_UP_SECONDS / _seconds_per_step(version.first_detector))
    version.warm_up = int(np.clip(affordable, _LEAST_WARM_UP_STEPS, HISTORY_STEPS))
    return version


def _seconds_per_step(detector: Detector) -> float:
    def once() -> float:
        began = time.perf_counter()
        score([(start(detector), bytes(detector.dtype.itemsize))])
        return time.perf_counter() - began

    return min(once() for _ in range(3))


@dataclass(eq=False)
class Served:
    name: str
    origin: LoadedModel
    current: LoadedModel
    history: tuple[str, ...] = ()
    problem: str | None = None
    """Why this replica could not follow the latest swap."""


class ServedModels:
    def __init__(self, models: Sequence[str], settings: Settings, make_detector: Callable[..., Detector]) -> None:
        self.served: dict[str, Served] = {}
        self._settings = settings
        self._make_detector = make_detector
        self._swapping = asyncio.Lock()
        for model in [open_model(reference) for reference in models]:
            if model.name in self.served:
                raise InputError(f"two models are named {model.name}: rename one of the folders")
            version = self._load(model)
            self.served[model.name] = Served(model.name, version, version)

    def _load(self, model: Model) -> LoadedModel:
        version = load(model, self._settings.rule, self._settings.device, self._make_detector)
        if (
            size := max(detector.dtype.itemsize for detector in version.detectors.values())
        ) * 2 > self._settings.max_message:
            raise InputError(f"a step of model {model.name} has {size} bytes: raise --max-message-mb")
        if version.first_detector.rule is None:
            log.warning(
                "model %s IS NOT CALIBRATED: it scores steps but no novelty halts anybody. "
                "Run `offmap calibrate`, or name a --rule",
                model.name,
            )
        return version

    def find(self, name: str | None) -> Served:
        if name is None and len(self.served) == 1:
            return next(iter(self.served.values()))
        if name is None:
            raise InputError(f"name a model: this service has {', '.join(self.served)}")
        if name not in self.served:
            raise Refused(404, f"unknown model {name[:200]!r}: this service has {', '.join(self.served)}")
        return self.served[name]

    async def swap(self, served: Served, target: str | None, by: str, reason: str, store_sync: StoreSync) -> None:
        """Replace the model on every replica by `target`, or without one by its predecessor."""
        async with self._swapping:
            if target is None and not served.history:
                raise Refused(409, f"model {served.name} has not been swapped, so there is nothing to roll back")
            history = served.history[:-1] if target is None else (*served.history, target)
            version = await self._prepare(served, history)
            swap = Swap(name=served.name, origin=served.origin.first_detector.digest, history=history)
            await store_sync.commit([Event(kind="swap", by=by, reason=reason, swap=swap)])
            _install(served, version, history)

    async def follow(self, name: str, store_sync: StoreSync) -> None:
        """Catch up with the latest swap of `name`."""
        async with self._swapping:
            served, swap = self.served.get(name), store_sync.active_halts.swaps[name]
            if served is None or swap.history == served.history:
                return
            if swap.origin != served.origin.first_detector.digest:
                log.warning("model %s is not the one that was swapped earlier, so it is served as given", name)
                return
            try:
                _install(served, await self._prepare(served, swap.history), swap.history)
            except (OffmapError, OSError) as error:
                served.problem = f"could not follow the swap: {error}"
                log.error("model %s: %s", name, served.problem)

    async def _prepare(self, served: Served, history: tuple[str, ...]) -> LoadedModel:
        if not history:
            return served.origin
        version = await asyncio.to_thread(self._load_aside, self._locate(served, history[-1]))
        _check_fit(served, version)
        return version

    def _locate(self, served: Served, name: str) -> Path:
        parent = (self._settings.model_folder or served.origin.model.folder.absolute().parent).absolute()
        for folder in parent.iterdir():
            if folder.name == name and (folder / "model.json").is_file():
                return folder
        raise Refused(404, f"the service's model folder {parent} has no model {name!r}")

    def _load_aside(self, folder: Path) -> LoadedModel:
        model, settings = open_model(str(folder)), self._settings
        # Exporting a graph imports torch, which would hold the interpreter past agents' deadlines.
        # Another process fills the cache instead; whatever goes wrong there is reported by the load below.
        command = [sys.executable, "-P", "-m", __name__, str(folder), settings.rule or "", settings.device]
        subprocess.run(command, capture_output=True, check=False)
        return self._load(model)


def _install(served: Served, version: LoadedModel, history: tuple[str, ...]) -> None:
    served.current, served.history, served.problem = version, history, None
    log.info("model %s is now %s (%.12s)", served.name, version.model.name, version.model.digest)


def _check_fit(served: Served, new: LoadedModel) -> None:
    """Agents in mid-episode must be able to go on sending the same steps, and still be protected."""
    old, name = served.origin, new.model.name
    for source, detector in old.detectors.items():
        if source not in new.detectors and detector.rule is not None:
            raise Refused(409, f"model {name} cannot replace {served.name}: {new.refused[source]}")
        if source in new.detectors and new.detectors[source].dtype != detector.dtype:
            raise Refused(409, f"model {name} takes other observations, actions or h than {served.name}")
    ours, theirs = old.model.spaces, new.model.spaces
    if ours.observations != theirs.observations or (ours.actions.bounded and ours.actions != theirs.actions):
        raise Refused(409, f"model {name} takes other observations or actions than {served.name}")
    if new.first_detector.rule is None and old.first_detector.rule is not None:
        raise Refused(409, f"model {name} is not calibrated, so it would halt nobody")


if __name__ == "__main__":
    load(open_model(sys.argv[1]), sys.argv[2] or None, sys.argv[3])
