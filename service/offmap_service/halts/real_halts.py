"""Replays the halts that operators marked real, so that a swap cannot quietly install a blind model."""

import asyncio
from functools import partial

from offmap.errors import InputError
from offmap_models.monitoring.agent_state import score, start
from offmap_models.monitoring.detector import Detector
from offmap_service.errors import Refused
from offmap_service.halts import evidence
from offmap_service.models.served_models import LoadedModel
from offmap_service.state.halt_index import HaltIndex, Search
from offmap_service.state.store_sync import StoreSync

MAX_REPLAYED = 200
_NAMED = 5
_WARM_UP_STEPS = 8


async def check_real_halts(store_sync: StoreSync, index: HaltIndex, old: LoadedModel, new: LoadedModel) -> None:
    """Refuses `new` if it misses one that `old` catches."""
    search, store = Search(active=False, model=old.name, cause="novelty", outcome="real"), store_sync.store
    ids, _ = await index.page(search, 10 * MAX_REPLAYED, None)
    kept = await store_sync.ask(partial(store.with_evidence, ids))
    replayed, lost = 0, []
    for halt_id in [each for each in ids if each in kept][:MAX_REPLAYED]:
        if data := await store_sync.ask(partial(store.evidence, halt_id)):
            replayed += 1
            if await asyncio.to_thread(_is_lost, data, old, new):
                lost.append(halt_id)
    if lost:
        raise Refused(
            409,
            f"model {new.model.name} would miss {len(lost)} of the {replayed} halts that were marked real "
            f"({', '.join(lost[:_NAMED])}): pass --accept-loss if it is meant to",
        )


def _is_lost(data: bytes, old: LoadedModel, new: LoadedModel) -> bool:
    try:
        steps = evidence.decode(data, old)
    except InputError:
        return False  # From a model with other observations that once had this name.
    if steps.source not in new.detectors:
        return True
    caught, nearest = _replay(new.detector(steps.source), steps)
    if caught:
        return False
    old_caught, old_nearest = _replay(old.detector(steps.source), steps)
    # Evidence can begin after a slow fault did, and then neither model reaches its limit from a fresh start.
    return old_caught or (old.detector(steps.source).digest == steps.detector and nearest < old_nearest / 2)


def _replay(detector: Detector, steps: evidence.Steps) -> tuple[bool, float]:
    """Whether it fires, and its highest nearness. Both models start afresh, so that they are compared fairly."""
    position, caught, nearest = start(detector), False, 0.0
    # A start in mid-episode is taken for a reset, which surprises any model.
    warm_up = min(_WARM_UP_STEPS, len(steps.data) // 2) if steps.first_step else 0
    for row, data in enumerate(steps.data):
        [outcome] = score([(position, data)])
        position = position.after(outcome)
        if row >= warm_up:
            caught, nearest = caught or outcome.fired, max(nearest, outcome.nearness or 0.0)
    return caught, nearest
