"""A ROS 1 or ROS 2 bag's topics and messages, through `rosbags`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from offmap.errors import InputError, OffmapError
from offmap.robots.topics import MessageType

_IDL_SEPARATOR = "=" * 80 + "\nIDL: "


class UnknownType(InputError):
    """Neither the bag nor the mapping defines a topic's type."""


def is_bag(path: Path) -> bool:
    if not path.is_dir():
        return path.name.lower().endswith((".bag", ".bag.active", ".mcap", ".db3"))
    try:
        with (path / "metadata.yaml").open("rb") as file:
            return b"rosbag2_bagfile_information" in file.read(4096)
    except OSError:
        return False


@contextmanager
def _damage_named(path: Path) -> Iterator[None]:
    """On a damaged file `rosbags` lets through the errors of SQLite, struct and each decompressor."""
    try:
        yield
    except (OffmapError, ImportError, PermissionError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise InputError(f"{path} is truncated or damaged, or is no ROS bag ({cause:.200})") from error


class Bag:
    """An open bag. Times are in nanoseconds, and are when the recorder received each message."""

    def __init__(self, path: Path, reader: Any, is_ros1: bool, definitions: Sequence[Path]) -> None:
        self.path, self._reader, self._is_ros1, self._definitions = path, reader, is_ros1, definitions
        self.start, self.stop = reader.start_time, reader.end_time
        self._connections: dict[str, list[Any]] = {}
        for connection in sorted(reader.connections, key=lambda connection: connection.topic):
            self._connections.setdefault(connection.topic, []).append(connection)
        self.counts = {topic: sum(each.msgcount for each in found) for topic, found in self._connections.items()}

    def type_name(self, topic: str) -> str:
        return str(max(self._connections[topic], key=lambda connection: connection.msgcount).msgtype)

    def type_of(self, topic: str) -> MessageType:
        if not self.counts.get(topic):
            others = [name for name, count in self.counts.items() if count]
            listing = ", ".join(others[:30]) + (", ..." if len(others) > 30 else "")
            raise InputError(f"{self.path} has no message on the topic {topic} (it has: {listing or 'none'})")
        used = [connection for connection in self._connections[topic] if connection.msgcount]
        if len(names := sorted({connection.msgtype for connection in used})) > 1:
            raise InputError(f"{self.path}: {topic} has several types ({', '.join(names)})")
        return MessageType(names[0], partial(self._decode, self._store_for(used[0]), names[0]))

    def messages(
        self, topics: Collection[str], start: int | None = None, stop: int | None = None
    ) -> Iterator[tuple[str, int, bytes]]:
        connections = [connection for topic in topics for connection in self._connections[topic]]
        with _damage_named(self.path):
            for connection, time, content in self._reader.messages(connections, start, stop):
                yield connection.topic, time, content

    def _decode(self, store: Any, name: str, content: bytes) -> Any:
        try:
            return store.deserialize_ros1(content, name) if self._is_ros1 else store.deserialize_cdr(content, name)
        except Exception as error:
            raise InputError(f"a message is damaged, or does not match the definition of {name}") from error

    def _store_for(self, connection: Any) -> Any:
        """Types are read one by one, so that a definition that cannot be parsed spoils only its own topic."""
        from rosbags.interfaces import MessageDefinitionFormat
        from rosbags.typesys import Stores, TypesysError, get_types_from_idl, get_types_from_msg, get_typestore

        name, (form, text) = connection.msgtype, connection.msgdef
        try:
            if form == MessageDefinitionFormat.MSG and text:
                (store := get_typestore(Stores.EMPTY)).register(get_types_from_msg(text, name))
            elif text:
                parts = [part.partition("\n")[2] for part in text.split(_IDL_SEPARATOR)[1:]] or [text]
                types = {name: fields for part in parts for name, fields in get_types_from_idl(part).items()}
                (store := get_typestore(Stores.EMPTY)).register(types)
            else:
                store = self._known_types
            store.get_msgdef(name)
        except (TypesysError, KeyError) as error:
            raise UnknownType(
                f"{self.path}: {connection.topic} has the unknown type {name}: "
                "list its .msg file, and those that it uses, under `messages` in the mapping"
            ) from error
        return store

    @cached_property
    def _known_types(self) -> Any:
        """Bags hold their types' definitions from Iron on, so one without them is Humble's or older."""
        from rosbags.typesys import Stores, TypesysError, get_types_from_msg, get_typestore

        store = get_typestore(Stores.ROS2_HUMBLE)
        for path in self._definitions:
            name = f"{path.absolute().parent.parent.name}/msg/{path.stem}"
            try:
                store.register(get_types_from_msg(path.read_text("utf-8-sig"), name))
            except (OSError, UnicodeError, TypesysError) as error:
                raise InputError(f"{path} cannot be read as the definition of {name}: {error!s:.100}") from error
        return store


@contextmanager
def open_bag(path: Path, definitions: Sequence[Path] = ()) -> Iterator[Bag]:
    """`definitions` are `.msg` files, each in its package's `msg` folder."""
    from rosbags import rosbag1, rosbag2

    is_ros1 = not path.is_dir() and path.suffix.lower() in (".bag", ".active")
    with _damage_named(path):
        reader = rosbag1.Reader(path) if is_ros1 else rosbag2.Reader(path)
        reader.open()
    try:
        yield Bag(path, reader, is_ros1, definitions)
    finally:
        reader.close()
