import subprocess
import sys
from datetime import timedelta

import pytest
from click.testing import CliRunner

from longhist.jobs.cli import main
from longhist.jobs.config import load_config

MINIMAL = '[surfaces]\nfeed = "ads"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('warehose = "w"\n' + MINIMAL, 'unknown key "warehose". Did you mean "warehouse"?'),
        (MINIMAL + '[sources.a]\npath = "x"\ncolumns = { time_stamp = "t" }', 'Did you mean "timestamp"?'),
        (MINIMAL + "[sources.a]\nwhere = 'true'", "sources.a.path: Field required"),
        (MINIMAL + '[sources.a]\npath = "x"\ntimezone = "Mars"', 'unknown time zone "Mars"'),
        (MINIMAL + '[sources.a]\npath = "x"\ntable = "db.t"', "so it takes no `path`"),
        (MINIMAL + '[sources.a]\npath = "x"\nclicks_within = "1m"\ncolumns = { impression_id = "i" }', "Drop one"),
        (MINIMAL + "[model]\nlag = 2", "model.lag: 2 is not a duration"),
        (MINIMAL + '[model]\ntarget_surface = "fed"', 'Did you mean "feed"?'),
        (MINIMAL + '[sources.a]\npath = "nowhere/*.csv"', "sources.a.path: no file matches"),
        (MINIMAL, "has no sources"),
        ('[surfaces]\nfeed = "ad"', "surfaces.feed: Input should be 'ads' or 'organic'"),
        ("[surfaces", "line 1"),
        (None, "does not exist"),
    ],
)
def test_wrong_config_exits_2_with_one_line_and_writes_nothing(tmp_path, text, message):
    if text is not None:
        (tmp_path / "longhist.toml").write_text(text + "\n")
    result = CliRunner().invoke(main, ["ingest", "--json", "--config", str(tmp_path / "longhist.toml")])
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert message in line
    assert not (tmp_path / "warehouse").exists()


def test_defaults_and_a_file_saved_on_windows(tmp_path, monkeypatch):
    (tmp_path / "own.toml").write_bytes(("\ufeff" + MINIMAL).replace("\n", "\r\n").encode())
    monkeypatch.setenv("LONGHIST_CONFIG", str(tmp_path / "own.toml"))
    monkeypatch.setenv("LONGHIST_REDIS_URL", "redis://:hunter2@127.0.0.1:1")
    config = load_config()
    assert (config.name, config.warehouse, config.model.size) == ("longhist", str(tmp_path / "warehouse"), "paper")
    assert (config.model.lag, config.redis.expiry) == (timedelta(days=2), timedelta(days=28))
    assert config.redis.url.get_secret_value() == "redis://:hunter2@127.0.0.1:1"
    assert "hunter2" not in repr(config)


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("jobs.cli", "airflow numpy pyarrow pyspark torch"),
        ("jobs.refresh", "airflow pyspark torch"),
        ("featurestore", "pyarrow torch"),
    ],
)
def test_light_paths_import_nothing_heavy(module, heavy):
    code = f"import sys, longhist.{module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not set(heavy.split()) & set(loaded)
