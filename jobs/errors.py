"""Failures with a known cause. The command line prints their message, with no traceback."""


class JobError(Exception):
    """The job could not be done, and cannot be until a person changes something. Airflow does not retry it."""

    exit_code = 1


class TransientError(JobError):
    """The job could not be done this time, because of an outage or a lost race. Airflow retries it."""


class UsageError(JobError):
    """The arguments or the config are wrong."""

    exit_code = 2
