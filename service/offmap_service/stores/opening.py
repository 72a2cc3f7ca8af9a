"""Where halts, events and evidence outlive the process."""

from pathlib import Path

from offmap.errors import InputError
from offmap_service.stores.base import Store
from offmap_service.stores.sqlite import SqliteStore


def open_store(address: str) -> Store:
    scheme, is_url, _ = address.partition("://")
    if not is_url:
        return SqliteStore(Path(address).expanduser())
    if scheme not in ("redis", "rediss"):
        raise InputError(f"a store is a file's path, redis://... or rediss://..., not {scheme}://...")
    from offmap_service.stores.redis import RedisStore

    return RedisStore(address)
