"""A model's stored peaks, with the operators' present marks, as arrays that have a row for each record."""

import asyncio

import numpy as np

from offmap.protocol.halt import HOLDING
from offmap.spaces import Array
from offmap_models.monitoring.detector import Detector
from offmap_service.models.served_models import Served
from offmap_service.state.halt_index import HaltIndex, Search
from offmap_service.state.store_sync import StoreSync
from offmap_service.stores.base import KEPT_CLEARED
from offmap_service.stores.peaks import decode_peaks

# Halts share the store's connection, so it is never held for long.
_READ_AT_ONCE = 2000
_FIELDS = {"time": "f8", "steps": "i8", "seconds": "f8"} | dict.fromkeys(
    ("agent", "digest", "halt", "kind", "cause"), "U"
)


async def read_peaks(served: Served, store_sync: StoreSync, index: HaltIndex) -> dict[str, Array]:
    """Oldest first, and only those with the statistics of the model that is served now."""
    detector, stored = served.current.first_detector, dict[bytes, None]()
    # Newest first: a record that arrives meanwhile makes a page repeat one, and never skip one.
    offset = 0
    while page := await store_sync.ask(store_sync.store.peaks, served.name, _READ_AT_ONCE, offset):
        stored |= dict.fromkeys(page)
        offset += len(page)
    marks: dict[str, str] = {}
    for outcome in ("real", "false"):
        ids = await index.ids(Search(kind=(), active=False, outcome=outcome), KEPT_CLEARED)
        marks |= dict.fromkeys(ids, outcome)
    return await asyncio.to_thread(_table, list(stored), detector, marks)


def _table(stored: list[bytes], detector: Detector, marks: dict[str, str]) -> dict[str, Array]:
    records = [record for record in map(decode_peaks, stored) if record.statistics == detector.statistics_digest]
    records.sort(key=lambda record: record.time)
    peaks = np.frombuffer(b"".join(record.peaks for record in records), "<f4")
    return {name: np.array([getattr(record, name) for record in records], kind) for name, kind in _FIELDS.items()} | {
        "peaks": peaks.reshape(len(records), len(detector.statistic_names)),
        "statistics": np.array(detector.statistic_names, str),
        "statistics_digest": np.array(detector.statistics_digest),
        "outcome": np.array([marks.get(record.halt, "") for record in records], str),
        "stopped": np.array([record.kind in HOLDING for record in records], bool),
    }
