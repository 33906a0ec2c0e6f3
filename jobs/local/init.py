"""The files that a project starts with."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from longhist.jobs.errors import UsageError

DAG_FILE = '''\
"""The longhist DAGs. Put this file in Airflow's DAG folder."""

from longhist.dags import build_dags

# For a config kept beside this file: pathlib.Path(__file__).with_name("longhist.toml")
globals().update(build_dags({arguments}))
'''


@dataclass(frozen=True)
class Project:
    written: list[Path]
    kept: list[Path]

    def __str__(self) -> str:
        lines = [*(f"Wrote {path}" for path in self.written), *(f"Kept {path} as it was" for path in self.kept)]
        return "\n".join(
            [
                *lines,
                "Describe your logs in longhist.toml, and try them with `longhist ingest --dry-run`.",
                "Then copy dags/longhist_dags.py to your Airflow's DAG folder, or start one here with `longhist up`.",
            ]
        )


def init(folder: Path, draft: str | None = None) -> Project:
    config = folder.absolute() / "longhist.toml"
    if draft and config.exists():
        raise UsageError(f"{config} exists, and is left as it is. Name another folder for the draft.")
    contents = {
        config: draft or (files(__package__) / "longhist.toml").read_text(encoding="utf-8"),
        config.parent / "dags" / "longhist_dags.py": dag_file(config),
    }
    project = Project(written=[], kept=[])
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
            project.written.append(path)
        except FileExistsError:
            project.kept.append(path)
    return project


def dag_file(config_file: Path, *, scheduled: bool = True) -> str:
    return DAG_FILE.format(arguments=repr(str(config_file)) + ("" if scheduled else ", scheduled=False"))
