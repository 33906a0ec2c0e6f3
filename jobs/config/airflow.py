"""The `[airflow]` table: when the DAGs run, and where their tasks do."""

from longhist.jobs.config.section import Section


class AirflowConfig(Section):
    daily_schedule: str = "0 3 * * *"
