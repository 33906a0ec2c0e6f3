"""A model that release 0.1.0 trained, with the vectors and predictions that it gave. The fixture never changes."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from project import crowd

from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inference.prediction import Predictor
from longhist.model.inputs.history import Timelines
from longhist.model.manifest import Manifest

FIXTURE = Path(__file__).parents[2] / "fixtures/trained-by-0.1.0"
MODEL = FIXTURE / "model"


def test_it_gives_the_same_vectors_and_predictions():
    expected = json.loads((FIXTURE / "expected.json").read_text())
    timelines, predictor = Timelines.from_events(pq.read_table(FIXTURE / "events.parquet")), Predictor.load(MODEL)
    ads = np.flatnonzero(timelines.tokens(predictor.manifest.surfaces) == 2)
    np.testing.assert_allclose(BatchEncoder.load(MODEL).encode(timelines), expected["vectors"], atol=1e-4)
    np.testing.assert_allclose(predictor.predict(timelines, ads), expected["predictions"], atol=1e-4)


def test_its_manifest_is_written_again_as_it_was_so_that_its_exports_open_in_that_release():
    assert json.loads(Manifest.read(MODEL).to_json()) == json.loads((MODEL / "manifest.json").read_text())


@pytest.mark.parametrize("option", [("--continue-from",), ("--all-days", "--pretrained-by")])
def test_training_starts_from_it(project, option):
    project.log("1.csv", crowd(10, 10))
    project.load()
    released = project.warehouse.models.add(MODEL)
    trained = project.warehouse.models.manifest(project.run("train", *option, released.model_version)["model_version"])
    assert (trained.format_version, trained.size) == (2, released.size)
    assert BatchEncoder.load(project.warehouse.models.folder(trained.model_version)).manifest.width == 16
