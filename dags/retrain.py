from airflow.sdk import DAG, Context, TriggerRule

from longhist.dags.tasks.command import report_of
from longhist.dags.tasks.declare import command, longhist_dag
from longhist.dags.tasks.graph import promote_version
from longhist.jobs.config import Config

DOCS = """\
Train a new model version, and measure what it adds to the ranker.

The log of `evaluate` has the result. The log of `models` lists every version: give the new one to the promote DAG.
"""


def retrain(config: Config) -> DAG:
    with longhist_dag(config, "retrain", DOCS, schedule=config.airflow.retrain_schedule) as dag:
        ingest = command(config, "ingest")
        evaluate = command(config, "evaluate", lambda context: [f"--model={_trained(context)}"])
        ingest >> command(config, "merge", trigger_rule=TriggerRule.ALL_DONE) >> command(config, "train") >> evaluate
        # A refused file does not hold up training, but turns the run red at its end.
        [ingest, evaluate] >> command(config, "models")
        # The ranker's own model was fitted to the old predictions, so by default a person decides.
        if config.airflow.auto_promote:
            evaluate >> promote_version(config, lambda context: [_trained(context), "--retire-old"])[0]
    return dag


def _trained(context: Context) -> str:
    return str(report_of("train", context)["model_version"])
