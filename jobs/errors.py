"""Failures that the user can mend. The command line prints their message, with no traceback."""


class JobError(Exception):
    """The job could not be done."""

    exit_code = 1


class UsageError(JobError):
    """The arguments or the config are wrong."""

    exit_code = 2
