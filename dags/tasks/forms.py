"""The fields of trigger forms, and their values as a command's arguments."""

from airflow.sdk import Context, Param

from longhist.dags.tasks.exceptions import AirflowFailException
from longhist.jobs.config.section import nearest


def model_version() -> Param:
    about = "As the retrain DAG's `train_all_days` names it, or `longhist models`."
    return Param(
        type="string", pattern=r"^\s*[A-Za-z0-9][A-Za-z0-9_.-]*\s*$", title="Model version", description_md=about
    )


def text_list(title: str, description: str) -> Param:
    """The command checks each line. Airflow would show a pattern as its error."""
    return Param([], type=["array", "null"], items={"type": "string"}, title=title, description=description)


def texts(context: Context, field: str) -> list[str]:
    """The text of a field, or each of its lines, with no blank ones and no space around them."""
    value = context["params"][field]
    return [text for line in (value if isinstance(value, list) else [value or ""]) if (text := line.strip())]


def flags(context: Context, *fields: str) -> list[str]:
    """Each value is joined to its flag, so none can pass for another option."""
    arguments = []
    for field in fields:
        flag, value = "--" + field.replace("_", "-"), context["params"][field]
        if value is True:
            arguments.append(flag)
        elif value:
            arguments += [f"{flag}={text}" for text in texts(context, field)]
    return arguments


def refuse_unknown_fields(context: Context) -> None:
    """Airflow validates only the fields that a form declares. A misspelt `dry_run` would be a real run."""
    known = list(context["task"].params)
    for field in context["dag_run"].conf or {}:
        # OpenLineage adds its key to any run that another DAG triggers.
        if field not in (*known, "openlineage"):
            hint = nearest(field, known) if known else "This DAG takes none."
            raise AirflowFailException(f'Unknown field "{field}". {hint}')
