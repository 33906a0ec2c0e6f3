"""A trained model of each format, with the vectors and predictions that it gave. A fixture never changes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from project import crowd

from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inference.prediction import Predictor
from longhist.model.inputs.history import Timelines
from longhist.model.manifest import Manifest


@pytest.fixture(params=["trained-by-0.1.0", "format-2"])
def stored(request):
    return Path(__file__).parents[2] / "fixtures" / request.param


def test_it_gives_the_same_vectors_and_predictions(stored):
    expected, predictor = json.loads((stored / "expected.json").read_text()), Predictor.load(stored / "model")
    timelines, manifest = Timelines.from_events(pq.read_table(stored / "events.parquet")), predictor.manifest
    ads = np.flatnonzero(timelines.tokens(manifest.surfaces) == 2)
    vectors, cells = BatchEncoder.load(stored / "model").encode(timelines), manifest.width - manifest.size.counter_cells
    np.testing.assert_allclose(vectors, expected["vectors"], atol=1e-4)
    assert vectors[:, cells:].tolist() == [vector[cells:] for vector in expected["vectors"]]
    np.testing.assert_allclose(predictor.predict(timelines, ads), expected["predictions"], atol=2e-4)


def test_its_manifest_is_written_again_as_it_was_so_that_its_exports_open_in_its_own_release(stored):
    written = Manifest.read(stored / "model").to_json()
    assert json.loads(written) == json.loads((stored / "model/manifest.json").read_text())


@pytest.mark.parametrize("option", [("--continue-from",), ("--all-days", "--pretrained-by")])
def test_training_starts_from_it(project, stored, option):
    project.log("1.csv", crowd(10, 10))
    project.load()
    source = project.warehouse.models.add(stored / "model")
    version = project.run("train", *option, source.model_version)["model_version"]
    trained = BatchEncoder.load(project.warehouse.models.folder(version)).manifest
    assert (trained.format_version, trained.size) == (2, source.size)


def test_loading_a_model_does_not_import_the_compiler(stored):
    load = "from longhist.model.inference.prediction import Predictor; Predictor.load(sys.argv[1], device='cpu')"
    code = f"import sys; {load}; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, stored / "model"], check=True)
