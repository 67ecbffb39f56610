"""Sequential readers of the ROS 1, MCAP and SQLite bag containers.

No index is used, because a recording that ends in a power loss has none. A reader yields every
record before any damage, and then raises one of CORRUPTION_ERRORS.
"""

import bz2
import io
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any, NamedTuple

import lz4.frame
import zstandard
from mcap import records as mcap_records
from mcap.exceptions import McapError
from mcap.stream_reader import StreamReader

from deep_forest_core.errors import InputError
from deep_forest_infer.poses.clock import NANOSECONDS_PER_SECOND

_ROS1_MAGIC = b"#ROSBAG V2.0\n"
_MCAP_MAGIC = b"\x89MCAP0\r\n"
_SQLITE_MAGIC = b"SQLite format 3\0"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ROS1_OP_MESSAGE = b"\x02"
_ROS1_OP_BAG_HEADER = b"\x03"
_ROS1_OP_CHUNK = b"\x05"
_ROS1_OP_CONNECTION = b"\x07"
_ROS1_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"none": bytes,
    b"bz2": bz2.decompress,
    b"lz4": lz4.frame.decompress,
}
_MAX_RECORD_BYTES = 2**30
# What the readers and their decompressors raise for truncated or corrupt data.
CORRUPTION_ERRORS = (
    McapError,
    zstandard.ZstdError,
    sqlite3.DatabaseError,
    struct.error,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    OSError,
)


class Channel(NamedTuple):
    """A recorded topic.

    Attributes:
        topic: The topic's name.
        message_type: The type's ROS 2 name, such as sensor_msgs/msg/Image.
        is_ros1: Whether messages use ROS 1 serialization rather than CDR.
        definition: The type's definition in .msg or IDL syntax; empty if the bag stores none.
    """

    topic: str
    message_type: str
    is_ros1: bool
    definition: str


class RawRecord(NamedTuple):
    """A serialized message with its channel and record time."""

    channel: Channel
    received_ns: int
    data: bytes


type ChannelFilter = Callable[[Channel], bool]


def read_records(path: Path, needs_data: ChannelFilter) -> Iterator[RawRecord]:
    """Yield every record of a bag file, which may be Zstandard-compressed, in file order.

    Args:
        path: The file. Its first bytes determine the container format.
        needs_data: Records of channels for which this is false may have empty data.

    Raises:
        InputError: The file is empty or not a bag.
    """
    with path.open("rb") as file:
        yield from _read_stream(path, file, needs_data)


def decompress_message(record: RawRecord) -> bytes:
    """Undo ROS 2's optional per-message compression. CDR never starts with Zstandard's magic."""
    if record.channel.is_ros1 or not record.data.startswith(_ZSTD_MAGIC):
        return record.data
    return zstandard.ZstdDecompressor().decompressobj().decompress(record.data)


def _read_stream(path: Path, stream: Any, needs_data: ChannelFilter) -> Iterator[RawRecord]:
    prefix = stream.peek(len(_SQLITE_MAGIC))
    if prefix.startswith(_ZSTD_MAGIC):
        reader: Any = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
        yield from _read_stream(path, io.BufferedReader(reader), needs_data)
    elif prefix.startswith(_ROS1_MAGIC):
        stream.read(len(_ROS1_MAGIC))
        yield from _read_ros1(stream)
    elif prefix.startswith(_MCAP_MAGIC):
        yield from _read_mcap(stream)
    elif prefix.startswith(_SQLITE_MAGIC) and stream.seekable():
        yield from _read_sqlite(path, needs_data)
    elif prefix.startswith(_SQLITE_MAGIC):
        with tempfile.NamedTemporaryFile(prefix="deep_forest_") as decompressed_file:
            shutil.copyfileobj(stream, decompressed_file)
            decompressed_file.flush()
            yield from _read_sqlite(Path(decompressed_file.name), needs_data)
    elif prefix:
        raise InputError(f"{path} is neither a ROS bag nor a directory")
    else:
        raise InputError(f"{path} is empty")


def _create_channel(topic: str, type_name: str, definition: str, *, is_ros1: bool) -> Channel:
    package, _, name = type_name.rpartition("/")
    return Channel(topic, f"{package.removesuffix('/msg')}/msg/{name}", is_ros1, definition)


def _read_mcap(stream: Any) -> Iterator[RawRecord]:
    schemas: dict[int, tuple[str, str]] = {}
    channels: dict[int, Channel] = {}
    for record in StreamReader(stream, record_size_limit=_MAX_RECORD_BYTES).records:
        match record:
            case mcap_records.Message():
                yield RawRecord(channels[record.channel_id], record.log_time, record.data)
            case mcap_records.Schema():
                schemas[record.id] = (record.name, record.data.decode(errors="replace"))
            case mcap_records.Channel():
                type_name, definition = schemas.get(record.schema_id, ("", ""))
                channels[record.id] = _create_channel(
                    record.topic, type_name, definition, is_ros1=record.message_encoding == "ros1"
                )
            case mcap_records.DataEnd():
                return


def _read_sqlite(path: Path, needs_data: ChannelFilter) -> Iterator[RawRecord]:
    # After a power loss the latest messages are in the write-ahead log, which immutable=1 ignores.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)) as database:
        database.execute("PRAGMA writable_schema = ON")  # Allows opening a truncated file.
        definitions = {}
        if database.execute("PRAGMA table_info(message_definitions)").fetchall():
            query = "SELECT topic_type, encoded_message_definition FROM message_definitions"
            definitions = dict(database.execute(query))
        channels = {
            topic_id: _create_channel(
                topic, type_name, definitions.get(type_name, ""), is_ros1=False
            )
            for topic_id, topic, type_name in database.execute("SELECT id, name, type FROM topics")
        }
        needed_ids = [topic_id for topic_id, channel in channels.items() if needs_data(channel)]
        placeholders = ",".join("?" * len(needed_ids))
        query = (
            "SELECT topic_id, timestamp, "
            f"CASE WHEN topic_id IN ({placeholders}) THEN data ELSE x'' END "
            "FROM messages ORDER BY id"
        )
        for topic_id, received_ns, data in database.execute(query, needed_ids):
            yield RawRecord(channels[topic_id], received_ns, data)


def _read_ros1(stream: IO[bytes]) -> Iterator[RawRecord]:
    channels: dict[bytes, Channel] = {}
    has_index = False
    for header, data in _iterate_ros1_records(stream):
        if header[b"op"] == _ROS1_OP_MESSAGE:
            seconds, nanoseconds = struct.unpack("<II", header[b"time"])
            received_ns = seconds * NANOSECONDS_PER_SECOND + nanoseconds
            yield RawRecord(channels[header[b"conn"]], received_ns, data)
        elif header[b"op"] == _ROS1_OP_CONNECTION:
            connection = _parse_ros1_fields(data) | header
            topic, type_name, definition = (
                connection[key].decode(errors="replace")
                for key in (b"topic", b"type", b"message_definition")
            )
            channels[header[b"conn"]] = _create_channel(topic, type_name, definition, is_ros1=True)
        elif header[b"op"] == _ROS1_OP_BAG_HEADER:
            has_index = any(header[b"index_pos"])
    if not has_index:
        raise EOFError("the bag was not closed")


def _iterate_ros1_records(stream: IO[bytes]) -> Iterator[tuple[dict[bytes, bytes], bytes]]:
    """Yield each record's header fields and data, descending into chunks.

    A chunk that was never closed has length 0, so its records follow it at the top level.
    """
    while (header_bytes := _read_length_prefixed(stream)) is not None:
        header = _parse_ros1_fields(header_bytes)
        data = _read_length_prefixed(stream) or b""
        if header[b"op"] != _ROS1_OP_CHUNK:
            yield header, data
        elif data:
            chunk = _ROS1_DECOMPRESSORS[header[b"compression"]](data)
            yield from _iterate_ros1_records(io.BytesIO(chunk))


def _parse_ros1_fields(data: bytes) -> dict[bytes, bytes]:
    stream = io.BytesIO(data)
    fields = {}
    while field := _read_length_prefixed(stream):
        name, _, value = field.partition(b"=")
        fields[name] = value
    return fields


def _read_length_prefixed(stream: IO[bytes]) -> bytes | None:
    """Read a uint32 length and that many bytes. Return None at the end of the stream."""
    prefix = stream.read(4)
    if not prefix:
        return None
    (size,) = struct.unpack("<I", prefix)
    if size > _MAX_RECORD_BYTES:
        raise EOFError(f"a record claims {size} bytes")
    data = stream.read(size)
    if len(data) < size:
        raise EOFError(f"a record of {size} bytes is truncated")
    return data
