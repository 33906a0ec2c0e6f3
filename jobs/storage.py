"""One way to reach files, on a volume or in object storage, from the driver and from executors."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from longhist.jobs.errors import UsageError


def locate(uri: str) -> tuple[fs.FileSystem, str]:
    """The file system that holds `uri`, and the path within it."""
    scheme, _, path = uri.rpartition("://")
    return _file_system(scheme or "file"), path


def absolute(given: str) -> str:
    """A path or URI from the command line."""
    return given if "://" in given else str(Path(given).absolute())


def child(uri: str, path: str) -> str:
    """The URI of another path on the file system of `uri`."""
    return "".join(uri.rpartition("://")[:2]) + path


def exists(uri: str) -> bool:
    files, path = locate(uri)
    return bool(files.get_file_info(path).type != fs.FileType.NotFound)


def listing(uri: str) -> list[fs.FileInfo]:
    files, path = locate(uri)
    return list(files.get_file_info(fs.FileSelector(path, allow_not_found=True)))


def read_bytes(uri: str) -> bytes:
    files, path = locate(uri)
    with files.open_input_stream(path, compression=None) as stream:
        return bytes(stream.read())


def write_bytes(uri: str, content: bytes) -> None:
    with replacing(uri) as stream:
        stream.write(content)


@contextlib.contextmanager
def replacing(uri: str) -> Iterator[pa.NativeFile]:
    """Readers see all that is written to it, or nothing."""
    files, path = locate(uri)
    partial = f"{path}.{os.urandom(4).hex()}.tmp"
    files.create_dir(path.rpartition("/")[0] or "/")
    try:
        with files.open_output_stream(partial, compression=None) as stream:
            yield stream
        files.move(partial, path)
    finally:
        delete(child(uri, partial))


def delete(uri: str) -> None:
    """It is no error if another process got there first."""
    files, path = locate(uri)
    try:
        files.delete_file(path)
    except OSError:
        if exists(uri):
            raise


@functools.cache
def _file_system(scheme: str) -> fs.FileSystem:
    if scheme == "file":
        return fs.LocalFileSystem()
    if scheme == "s3":
        return fs.S3FileSystem(endpoint_override=os.environ.get("AWS_ENDPOINT_URL"))
    raise UsageError(f'Cannot read "{scheme}://". Give a path, or a URI that starts with s3://.')
