"""One way to reach files, on a volume or in object storage, from the driver and from executors."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from longhist.jobs.errors import UsageError

ENDPOINT_VARIABLES = {"s3": "AWS_ENDPOINT_URL", "az": "AZURE_STORAGE_ENDPOINT"}
CREDENTIAL_PREFIXES = ("AWS_", "AZURE_STORAGE_")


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


def is_local(uri: str) -> bool:
    return uri.rpartition("://")[0] in ("", "file")


def all_exist(uris: Sequence[str]) -> bool:
    """They are on one file system."""
    found = locate(uris[0])[0].get_file_info([locate(uri)[1] for uri in uris]) if uris else []
    return all(info.type != fs.FileType.NotFound for info in found)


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


def read_json_files(folder: str) -> dict[str, Any]:
    """Each by its URI, but for those that another process deletes meanwhile."""
    found = {}
    for uri in (f"{folder}/{info.base_name}" for info in listing(folder) if info.extension == "json"):
        with contextlib.suppress(FileNotFoundError):
            found[uri] = json.loads(read_bytes(uri))
    return found


def write_bytes(uri: str, content: bytes) -> None:
    with replacing(uri) as stream:
        stream.write(content)


@contextlib.contextmanager
def replacing(uri: str) -> Iterator[pa.NativeFile]:
    """Readers see all that is written to it, or nothing."""
    files, path = locate(uri)
    if not is_local(uri):
        # An upload is atomic. A move would be a copy, which S3 limits to 5 GB.
        with tempfile.NamedTemporaryFile() as spool:
            with pa.OSFile(spool.name, "wb") as stream:
                yield stream
            _upload(spool.name, uri)
        return
    partial = f"{path}.{os.urandom(4).hex()}.tmp"
    files.create_dir(path.rpartition("/")[0] or "/")
    try:
        with files.open_output_stream(partial, compression=None) as stream:
            yield stream
        sync(child(uri, partial))
        files.move(partial, path)
        sync(uri.rpartition("/")[0] or "/")
    finally:
        delete(child(uri, partial))


def _upload(file: str, uri: str) -> None:
    files, path = locate(uri)
    if files.type_name != "abfs":
        fs.copy_files(file, path, destination_filesystem=files)
        return
    # On Azure pyarrow first empties the blob that it uploads to. A copy within the account shows all at once.
    partial = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        fs.copy_files(file, partial, destination_filesystem=files)
        files.copy_file(partial, path)
    finally:
        delete(child(uri, partial))


def sync(uri: str) -> None:
    """Make a file, and its name, outlast a power cut. An object store has done so by the end of an upload."""
    if is_local(uri):
        path = Path(locate(uri)[1])
        for each in (path, path.parent):
            descriptor = os.open(each, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def delete(uri: str) -> None:
    """It is no error if another process got there first."""
    files, path = locate(uri)
    try:
        files.delete_file(path)
    except OSError:
        if exists(uri):
            raise


def credentials() -> dict[str, str]:
    """The variables by which another process would reach the same object stores."""
    return {name: value for name, value in os.environ.items() if name.startswith(CREDENTIAL_PREFIXES)}


def delta_options(uri: str) -> dict[str, str]:
    """delta-rs reads the same variables as `_file_system`, but must be told that an http:// endpoint is meant."""
    endpoint = os.environ.get(ENDPOINT_VARIABLES.get(uri.rpartition("://")[0], ""), "")
    return {"allow_http": "true"} if endpoint.startswith("http://") else {}


@functools.cache
def _file_system(scheme: str) -> fs.FileSystem:
    if scheme == "file":
        return fs.LocalFileSystem()
    if scheme == "s3":
        return fs.S3FileSystem(endpoint_override=os.environ.get("AWS_ENDPOINT_URL"))
    if scheme == "gs":
        return fs.GcsFileSystem()
    if scheme == "az":
        return _azure()
    raise UsageError(f'Cannot read "{scheme}://". Give a path, or a URI that starts with s3://, gs:// or az://.')


def _azure() -> fs.FileSystem:
    """pyarrow reads none of the variables that delta-rs does. With no key or token, both use the machine's identity."""
    if not (account := os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")):
        raise UsageError("An az:// URI names a container. Set AZURE_STORAGE_ACCOUNT_NAME to its storage account.")
    options = {}
    if key := os.environ.get("AZURE_STORAGE_ACCOUNT_KEY"):
        options["account_key"] = key
    elif token := os.environ.get("AZURE_STORAGE_SAS_TOKEN"):
        options["sas_token"] = f"?{token.removeprefix('?')}"
    if (endpoint := urlsplit(os.environ.get(ENDPOINT_VARIABLES["az"], ""))).netloc:
        # pyarrow puts the account before an authority that starts with a dot, and otherwise after it, as a path.
        for service in ("blob", "dfs"):
            options[f"{service}_storage_scheme"] = endpoint.scheme
            authority = endpoint.netloc.removeprefix(account).replace(".blob.", f".{service}.")
            options[f"{service}_storage_authority"] = authority
    return fs.AzureFileSystem(account, **options)
