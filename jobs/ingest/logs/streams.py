"""A log file's bytes and text. A fault of the storage is retried, and is never taken for a fault of the file."""

import codecs
import contextlib
import io
import logging
import time
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from longhist.jobs.errors import TransientError
from longhist.jobs.ingest.logs.log_file import UNDECODABLE, LogFile, Split, UnreadableError
from longhist.jobs.storage import locate

log = logging.getLogger(__name__)

RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)
READ_BYTES = 4 << 20
HADOOP_BLOCK_BYTES = 64 << 20  # at most; it writes blocks of 256 KB
LZ4_FRAME, SNAPPY_FRAME = b"\x04\x22\x4d\x18", b"\xff\x06\x00\x00"

MARK_UNDECODABLE = "longhist.mark"
codecs.register_error(MARK_UNDECODABLE, lambda error: (UNDECODABLE, getattr(error, "end", 0)))


@contextlib.contextmanager
def open_bytes(file: LogFile) -> Iterator["StoredBytes"]:
    with StoredBytes(file) as stored:
        try:
            yield stored
        finally:
            if stored.failure:  # a parser may have wrapped it in an error of its own, or swallowed it
                raise stored.failure


@contextlib.contextmanager
def open_text(file: LogFile, split: Split) -> Iterator[io.TextIOWrapper]:
    """The lines that begin in this split of the file."""
    with open_bytes(file) as stored:
        share = split.of(file.size)
        edges = share.start, share.stop
        start, stored.end = [next_start(stored, at, b"\n") if 0 < at < file.size else at for at in edges]
        stored.seek(start)
        stream = _decompressed(io.BufferedReader(stored, READ_BYTES), file.compression)
        encoding = file.settings.encoding
        yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, MARK_UNDECODABLE)


class StoredBytes(io.RawIOBase):
    """It ends at the size that the file was listed with, so every pass over a growing file sees the same bytes."""

    def __init__(self, file: LogFile) -> None:
        self._file, self._position = file, 0
        self._handle: pa.NativeFile | None = None
        self.end = file.size
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.end)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.end - self._position)
        block = self._fetch(left if size < 0 else min(size, left)) if left and size else b""
        self._position += len(block)
        return block

    def readinto(self, buffer: Any) -> int:
        block = self.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)

    def close(self) -> None:
        self._handle = None
        super().close()

    def _fetch(self, size: int) -> bytes:
        files, path = locate(self._file.uri)
        pauses = iter(RETRY_PAUSES)
        while self.failure is None:
            try:
                if self._handle is None:
                    self._handle = files.open_input_file(path)
                return bytes(self._handle.read_at(size, self._position))
            except pa.ArrowInvalid:  # past the end: the file has shrunk since it was listed
                self.failure = UnreadableError("it changed while it was read. The next run tries it again.")
            except OSError as error:
                self._handle = None
                if isinstance(error, FileNotFoundError | PermissionError) or "ACCESS_DENIED" in str(error):
                    self.failure = UnreadableError(f"it cannot be opened ({error}).")
                elif (pause := next(pauses, None)) is None:
                    self.failure = unavailable(self._file, error)
                else:
                    log.info("Trying %s again in %g s: %s", self._file.name, pause, error)
                    time.sleep(pause)
        raise self.failure


def unavailable(file: LogFile, error: OSError) -> TransientError:
    return TransientError(f"The storage did not deliver {file.name} ({error}). Nothing was committed: run this again.")


def next_start(stream: "StoredBytes | IO[bytes]", position: int, separator: bytes) -> int:
    """The first place from `position` on that follows a separator, or else the end."""
    stream.seek(position - len(separator))
    window = b""
    while block := stream.read(1 << 16):
        window = window[-len(separator) :] + block
        if (found := window.find(separator)) >= 0:
            return stream.tell() - len(window) + found + len(separator)
    return stream.tell()


def _decompressed(stream: "io.BufferedReader[StoredBytes]", compression: str | None) -> IO[bytes]:
    if compression is None:
        return stream
    if compression == "snappy" and stream.peek(4).startswith(SNAPPY_FRAME):
        return io.BufferedReader(_Blocks(_snappy_frames(stream)))
    if compression == "snappy" or (compression == "lz4" and not stream.peek(4).startswith(LZ4_FRAME)):
        return io.BufferedReader(_Blocks(_hadoop_blocks(stream, compression)))
    # Arrow's gzip also reads the zlib streams that Hadoop calls deflate.
    plain: IO[bytes] = pa.CompressedInputStream(stream, "gzip" if compression == "deflate" else compression)
    return plain


def _hadoop_blocks(stream: "io.BufferedReader[StoredBytes]", compression: str) -> Iterator[bytes]:
    """What Spark writes. A block is its plain length and then chunks, each after its compressed length."""
    import cramjam

    while stream.peek(1):
        left = _length(stream)
        while left:
            chunk, plain = _exactly(stream, _length(stream)), bytearray(left)
            with _codec_errors():
                if compression == "lz4":
                    size = cramjam.lz4.decompress_block_into(chunk, plain, left)
                else:
                    size = cramjam.snappy.decompress_raw_into(chunk, plain)
            yield bytes(plain[:size])
            left -= size


def _snappy_frames(stream: IO[bytes]) -> Iterator[bytes]:
    """Snappy's own framing, which Firehose writes: a type, a length of three bytes, and the chunk."""
    import cramjam

    opening = _exactly(stream, 10)
    while head := stream.read(4):
        with _codec_errors():
            yield bytes(cramjam.snappy.decompress(opening + head + stream.read(int.from_bytes(head[1:], "little"))))


def _length(stream: IO[bytes]) -> int:
    if (length := int.from_bytes(_exactly(stream, 4))) > HADOOP_BLOCK_BYTES:
        raise OSError("it is not in Hadoop's blocks")
    return length


def _exactly(stream: IO[bytes], size: int) -> bytes:
    if len(block := stream.read(size)) < size:
        raise OSError("a compressed block ends early")
    return block


@contextlib.contextmanager
def _codec_errors() -> Iterator[None]:
    import cramjam

    try:
        yield
    except cramjam.DecompressionError as error:
        raise OSError(str(error)) from None


class _Blocks(io.RawIOBase):
    """Blocks of bytes as a stream."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._held = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(held))
        buffer[:size], self._held = held[:size], held[size:]
        return size
