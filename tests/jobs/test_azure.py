"""The same commands with logs and warehouse in Azure's Blob Storage, as its emulator serves it."""

import base64
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from processes import eventually
from project import Project, assert_same_vectors, crowd, day

from longhist.jobs import storage
from longhist.jobs.local.servers import HOST, free_port, is_listening, serve

pytestmark = pytest.mark.slow

KEY = base64.b64encode(b"azure-secret-9f2").decode()
USERS = [f"puid:u{number}" for number in range(30)]


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    if not shutil.which("azurite-blob"):
        pytest.skip("Azurite (azurite-blob) is not on the PATH")
    folder, port = tmp_path_factory.mktemp("azurite"), free_port()
    flags = ["--blobHost", HOST, "--blobPort", str(port), "--skipApiVersionCheck", "--disableTelemetry", "--silent"]
    accounts = os.environ | {"AZURITE_ACCOUNTS": f"tester:{KEY}"}
    with (
        serve("azurite", ["azurite-blob", "--location", str(folder), *flags], folder, accounts),
        pytest.MonkeyPatch.context() as patch,
    ):
        eventually(lambda: is_listening(port), seconds=600)
        patch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "tester")
        patch.setenv("AZURE_STORAGE_ACCOUNT_KEY", KEY)
        patch.setenv("AZURE_STORAGE_ENDPOINT", f"http://{HOST}:{port}/tester")
        storage.locate("az://ads")[0].create_dir("ads")
        yield "az://ads"


def test_file_that_is_being_replaced_is_never_seen_empty(container):
    storage.write_bytes(file := f"{container}/note.json", b"whole")
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(lambda: [storage.write_bytes(file, b"whole") for _ in range(20)])
        while not writing.done():
            assert storage.read_bytes(file) == b"whole"
        writing.result()


def test_azure_gives_the_same_vectors_as_a_laptop(container, project, tmp_path):
    rows = crowd(len(USERS))
    project.log("1.csv", rows[:100])
    project.log("2.csv", rows[100:])
    project.load()
    version = project.serve("--cutoff", day(3))
    project.run("forget", USERS[0])
    project.run("refresh", "--cutoff", day(9))

    storage.write_bytes(f"{container}/logs/1.csv", (project.folder / "logs/1.csv").read_bytes())
    table = f"{container}/table"
    write_deltalake(table, pa.Table.from_pylist(rows[100:]), storage_options=storage.delta_options(table))
    remote = Project(tmp_path / "remote", project.redis_url)
    remote.configure(
        f'[sources.log]\npath = "{container}/logs/*.csv"\n[sources.table]\npath = "{table}"',
        top=f'name = "remote"\nwarehouse = "{container}/warehouse"',
        more='[storage]\nvacuum_after = "0s"',
    )
    remote.warehouse.models.add(project.warehouse.models.folder(version))
    ingest = remote.spawn("ingest")  # in a Spark of its own, which started with these variables
    output, errors = ingest.communicate()
    assert ingest.returncode == 0, errors
    assert KEY not in output + errors
    assert remote.run("merge")["rows"] == len(rows)
    remote.run("promote", version, "--force", "--cutoff", day(3))
    remote.run("forget", USERS[0])
    planned = remote.run("plan", "--cutoff", day(9))
    assert remote.run("encode", "--plan", planned["plan"])["encoded"] == planned["due"] > 0
    remote.run("publish")
    assert remote.run("upkeep")["files_deleted"] > 0
    assert remote.timelines() == project.timelines()
    assert_same_vectors(remote.vectors(USERS), project.vectors(USERS))
    assert not (remote.folder / "warehouse").exists()
