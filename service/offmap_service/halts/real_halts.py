"""Puts a swap through the gate, with the halts that operators marked real, so that it installs no blind model."""

import asyncio

from offmap.errors import InputError
from offmap_models.adaptation import gate
from offmap_models.adaptation.real_halts import MAX_REPLAYED, caught_by_peaks, is_lost
from offmap_service.errors import Refused
from offmap_service.halts import evidence
from offmap_service.halts.peak_table import read_peaks
from offmap_service.models.served_models import LoadedModel, Served
from offmap_service.state.halt_index import HaltIndex, Search
from offmap_service.state.store_sync import StoreSync


async def check_swap(
    store_sync: StoreSync, index: HaltIndex, served: Served, accept_loss: bool, old: LoadedModel, new: LoadedModel
) -> list[str]:
    """The losses that `accept_loss` accepts. Without it, any loss is refused."""
    search = Search(kind=("halt", "would_halt"), active=False, model=old.name, cause="novelty", outcome="real")
    ids, _ = await index.page(search, 10 * MAX_REPLAYED, None)
    kept = await store_sync.ask(store_sync.store.with_evidence, ids)
    missed = []
    for halt_id in [each for each in ids if each in kept][:MAX_REPLAYED]:
        data = await store_sync.ask(store_sync.store.evidence, halt_id)
        if data is not None and await asyncio.to_thread(_is_missed, data, old, new):
            missed.append(halt_id)
    if missed:
        caught = caught_by_peaks(new.first_detector, await read_peaks(served, store_sync, index))
        missed = [each for each in missed if each not in caught]
    try:
        return await asyncio.to_thread(gate.check, old.model, new.model, missed, accept_loss)
    except gate.Refusal as refusal:
        raise Refused(409, str(refusal)) from refusal


def _is_missed(data: bytes, old: LoadedModel, new: LoadedModel) -> bool:
    arrays, metadata = evidence.decode(data)
    source, first_step = metadata["source"], metadata["first_step"]
    try:
        steps = evidence.steps_of(arrays, old.detector(source), old.name, first=first_step == 0)
    except InputError:
        return False  # From a model with other observations that once had this name.
    if source not in new.detectors:
        return True
    before, after = (each.for_agent(metadata["agent"]).detector(source) for each in (old, new))
    return is_lost(before, after, steps, first_step, metadata["judge"])
