import shlex

from airflow.sdk import DAG, Context

from longhist.dags.tasks.command import Command, Report, report_of
from longhist.dags.tasks.graph import command, longhist_dag, switch_version
from longhist.jobs.config import Config


def retrain(config: Config) -> DAG:
    about = "Train a new model version, and measure what it adds to the ranker."
    with longhist_dag(config, "retrain", about, schedule=config.airflow.retrain_schedule) as dag:
        # The ranker's own model was fitted to the old predictions, so by default a person decides.
        kind = Command if config.airflow.auto_promote else EvaluateAndAdvise
        evaluate = command(config, "evaluate", lambda context: [f"--model={_trained(context)}"], kind=kind)
        command(config, "train") >> evaluate
        if config.airflow.auto_promote:
            evaluate >> switch_version(config, "promote", lambda context: [_trained(context)])
    return dag


class EvaluateAndAdvise(Command):
    def conclude(self, report: Report) -> str:
        advice = (
            f"The report is {report['report']}. To serve this version, trigger the promote DAG, or run: "
            f"longhist promote {report['model_version']} --config {shlex.quote(self.config_file)}"
        )
        self.log.info("%s", advice)
        return advice


def _trained(context: Context) -> str:
    return str(report_of("train", context)["model_version"])
