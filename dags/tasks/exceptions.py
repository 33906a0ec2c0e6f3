"""Airflow's exceptions, which moved into its task SDK in 3.2."""

from typing import TYPE_CHECKING

import airflow

__all__ = ["AirflowException", "AirflowFailException", "AirflowSkipException", "AirflowTimetableInvalid"]

if TYPE_CHECKING or not airflow.__version__.startswith("3.1."):
    from airflow.sdk.exceptions import (
        AirflowException,
        AirflowFailException,
        AirflowSkipException,
        AirflowTimetableInvalid,
    )
else:
    from airflow.exceptions import AirflowException, AirflowFailException, AirflowSkipException, AirflowTimetableInvalid
