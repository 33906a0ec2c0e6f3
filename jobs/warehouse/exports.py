"""`exports`: for each promoted model version, the files that a ranker scores with."""

import shutil
from pathlib import Path

from longhist.jobs import storage
from longhist.jobs.errors import JobError
from longhist.jobs.warehouse.models import Models
from longhist.model.manifest import MANIFEST_FILE, Manifest


class Exports(Models):
    """Laid out and read as the models are. Unlike a model, an export is written again when the catalogs change."""

    def __init__(self, warehouse: str) -> None:
        super().__init__(warehouse)
        self._uri = f"{warehouse}/exports"

    def uri(self, version: str) -> str:
        return f"{self._uri}/{version}"

    def has(self, version: str) -> bool:
        return storage.exists(f"{self.uri(version)}/{MANIFEST_FILE}")

    def add(self, folder: Path) -> Manifest:
        """Each file is replaced in one step, since rankers may have it open. The manifest goes last."""
        manifest = Manifest.read(folder)
        for name in [*manifest.checksums, MANIFEST_FILE]:
            uri = f"{self.uri(manifest.model_version)}/{name}"
            with (folder / name).open("rb") as source, storage.replacing(uri) as target:
                shutil.copyfileobj(source, target)
        return manifest

    def _existing(self, version: str) -> str:
        if not self.has(version):
            raise JobError(f"{self._uri} has no export of {version}. Run `longhist export {version}`.")
        return self.uri(version)
