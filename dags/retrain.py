from airflow.sdk import DAG, Context, TriggerRule

from longhist.dags.tasks.command import report_of
from longhist.dags.tasks.declare import command, longhist_dag
from longhist.dags.tasks.graph import passed_gate, promote_version
from longhist.dags.tasks.output import Report
from longhist.jobs.config import Config

DOCS = """\
Train a new model version, and measure what it adds to the ranker.

| task | does |
|---|---|
| `train` | Goes on from the live version, or starts afresh if there is none. It holds out the newest days. |
| `evaluate` | Measures that candidate on those days. **The result is in its log.** |
| `gate` | Is red if the candidate is worse than the live version. The run then stops, and nothing has changed. |
| `train_all_days` | Teaches the candidate the held-out days. **Its log ends with the version to promote.** |
| `models` | Lists every version. |

Unless `auto_promote` is on, the ranker sees nothing new until you give that version to the promote DAG.
A training that is stopped resumes from its checkpoint when its task is cleared.
"""


def retrain(config: Config) -> DAG:
    def advice(trained: Report) -> str:
        version = trained["model_version"]
        if config.airflow.auto_promote:
            return f"Trained {version}, which the next tasks promote."
        # The ranker's own model was fitted to the old predictions, so by default a person decides.
        return f"To serve the new version, trigger {config.name}_promote with {version}"

    with longhist_dag(config, "retrain", DOCS, schedule=config.airflow.retrain_schedule) as dag:
        ingest = command(config, "ingest")
        merge = command(config, "merge", trigger_rule=TriggerRule.ALL_DONE)
        train = command(config, "train", ["--continue-from=live"])
        evaluate = command(config, "evaluate", lambda context: [f"--model={_candidate(context)}"])
        gate = command(config, "promote", _gate_options, task_id="gate", describe=passed_gate)
        last = command(config, "train", _all_days_options, task_id="train_all_days", describe=advice)
        ingest >> merge >> train >> evaluate >> gate >> last
        if config.airflow.auto_promote:
            check, promote = promote_version(config, lambda context: [_final(context), "--retire-old"])
            last >> check
            last = promote
        # A refused file does not hold up training, but turns the run red at its end.
        [ingest, last] >> command(config, "models")
    return dag


def _candidate(context: Context) -> str:
    return str(report_of("train", context)["model_version"])


def _final(context: Context) -> str:
    return str(report_of("train_all_days", context)["model_version"])


def _gate_options(context: Context) -> list[str]:
    return [_candidate(context), "--dry-run"]


def _all_days_options(context: Context) -> list[str]:
    return [f"--continue-from={_candidate(context)}", "--all-days"]
