"""`models`: an immutable folder for each model version."""

import tempfile
from functools import cached_property
from pathlib import Path

from pyarrow import fs

from longhist.jobs import storage
from longhist.jobs.config.section import nearest
from longhist.jobs.errors import UsageError
from longhist.model.manifest import MANIFEST_FILE, Manifest


class Models:
    def __init__(self, warehouse: str) -> None:
        self._uri = f"{warehouse}/models"

    def versions(self) -> list[str]:
        folders = (info.base_name for info in storage.listing(self._uri) if not info.is_file)
        return sorted(version for version in folders if storage.exists(f"{self._uri}/{version}/{MANIFEST_FILE}"))

    def all(self) -> list[Manifest]:
        return [self.manifest(version) for version in self.versions()]

    def manifest(self, version: str) -> Manifest:
        file = f"{self._existing(version)}/{MANIFEST_FILE}"
        return Manifest.from_json(storage.read_bytes(file), file)

    def folder(self, version: str) -> Path:
        """On this machine; from object storage, a copy that lasts as long as this object."""
        files, path = storage.locate(self._existing(version))
        if isinstance(files, fs.LocalFileSystem):
            return Path(path)
        copy = Path(self._copies.name, version)
        if not copy.exists():
            copy.mkdir()
            fs.copy_files(path, str(copy), source_filesystem=files)
        return copy

    def add(self, folder: Path) -> Manifest:
        """The manifest goes last, so a version that is listed is whole."""
        manifest = Manifest.read(folder)
        uri = f"{self._uri}/{manifest.model_version}"
        files, path = storage.locate(uri)
        files.create_dir(path)
        for file in folder.iterdir():
            if file.name != MANIFEST_FILE:
                fs.copy_files(str(file.absolute()), f"{path}/{file.name}", destination_filesystem=files)
                storage.sync(f"{uri}/{file.name}")
        storage.write_bytes(f"{uri}/{MANIFEST_FILE}", (folder / MANIFEST_FILE).read_bytes())
        return manifest

    def _existing(self, version: str) -> str:
        if version not in (known := self.versions()):
            advice = nearest(version, known) if known else "Make one with `longhist train`."
            raise UsageError(f'There is no model version "{version}" in {self._uri}. {advice}')
        return f"{self._uri}/{version}"

    @cached_property
    def _copies(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(prefix="longhist-models-")
