import numpy as np
import pandas as pd
import pytest
from project import Project, crowd, day, event


@pytest.fixture(scope="module")
def served(tmp_path_factory, redis_server, spark):
    """Redis holds the vectors at day 6. User 1's only click comes after that, and `gone` is forgotten."""
    project = Project(tmp_path_factory.mktemp("datasets"), redis_server)
    project.configure(top='name = "datasets"')
    own = [event("1", 1, "a"), event("1", 5.9, "b", event_id="slow"), event("1", 7, "c"), event("gone", 1)]
    project.log("1.csv", [*crowd(10), *own, {"timestamp": day(6.1), "puid": "1", "impression_id": "slow"}])
    project.log("repeats.csv", own)
    project.load()
    project.version = project.serve("--cutoff", day(6))
    project.run("forget", "puid:gone")
    return project


def written(project, *arguments):
    project.run(*arguments, "--out", project.folder / "out.parquet")
    return pd.read_parquet(project.folder / "out.parquet")


def assert_same(one, other):
    assert np.abs(one - other).max() <= 0.02 * np.abs(other).max()


def test_histories_are_resolved_and_stop_at_the_cutoff(served):
    everything = written(served, "histories")
    assert (len(everything), everything.user.nunique()) == (53, 11)
    own = everything[everything.puid == "1"]
    assert (list(own.item_id), list(own.clicked)) == (["a", "b", "c"], [False, True, False])
    own = written(served, "histories", "--cutoff", day(6)).query("user == 'puid:1'")
    assert (list(own.item_id), list(own.clicked)) == (["a", "b"], [False, False])


def test_current_vectors_are_those_in_redis(served):
    found = written(served, "vectors", "--model", served.version)
    assert (list(found), len(found)) == (["user", "cutoff", "vector"], 11)
    for user, cutoff, vector in found.itertuples(index=False):
        stored = served.store.get(user)
        assert (stored.cutoff, stored.vector.tolist()) == (cutoff, vector.tolist())
    out = served.folder / "none.parquet"
    assert "no stored vectors" in served.fail("vectors", "--model", served.new_model(), "--out", out)


@pytest.mark.parametrize("name", ["at.csv", "at.parquet"])
def test_vectors_at_a_time_are_those_served_then_in_the_order_asked(served, name):
    rows = [("1", 20), ("u3", 8), ("gone", 8), ("1", 8), ("1", 2.5), ("nobody", 8), ("1", 8.05), ("1", 8.2), ("u0", 8)]
    asked = pd.DataFrame({"user": [f"puid:{user}" for user, _ in rows], "timestamp": [day(days) for _, days in rows]})
    (asked.to_csv if "csv" in name else asked.to_parquet)(served.folder / name, index=False)
    found = written(served, "vectors", "--model", served.version, "--at", served.folder / name)

    assert list(found.user) == list(asked.user)
    assert (found.timestamp - found.cutoff == pd.Timedelta(days=2)).all()
    assert list(np.flatnonzero(found.vector.isna())) == [2, 4, 5]
    for row in (1, 3, 6, 8):
        assert_same(found.vector[row], served.store.get(found.user[row]).vector)
    assert len({tuple(found.vector[row]) for row in (0, 3, 6, 7)}) == 3  # before the click, after it, and after "c"


def test_vectors_at_leave_out_a_user_who_was_idle_then(served):
    pd.DataFrame({"user": "puid:1", "timestamp": [day(8), day(20)]}).to_csv(served.folder / "at.csv", index=False)
    served.configure(top='name = "datasets"', redis='active_within = "3d"')
    found = written(served, "vectors", "--model", served.version, "--at", served.folder / "at.csv")
    served.configure(top='name = "datasets"')
    assert list(found.vector.isna()) == [False, True]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,time\npuid:1,2026-01-09\n", "no column timestamp"),
        ("user,timestamp\npuid:1,2026-01-09\n1,2026-01-09\n", "row 2 of"),
        ("user,timestamp\npuid:1,2026-01-09\npuid:1,\n", "row 2 of"),
        ("user,timestamp\npuid:1,1767261600\n", "times in its timestamp column"),
        (None, "does not exist"),
    ],
)
def test_wrong_at_file_is_named_and_nothing_is_written(served, tmp_path, content, message):
    if content:
        (tmp_path / "at.csv").write_text(content)
    arguments = ["--model", served.version, "--at", tmp_path / "at.csv", "--out", tmp_path / "out.parquet"]
    assert message in served.fail("vectors", *arguments, exit_code=2)
    assert not (tmp_path / "out.parquet").exists()
