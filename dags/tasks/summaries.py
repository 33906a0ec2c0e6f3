"""The sentence that ends each task's log."""

import contextlib

from longhist.dags.tasks.output import Report

TEMPLATES = {
    "audit": "The sampled vectors in Redis agree with the plain model.",
    "backfill": "Read {files:,} files again: {accepted:,} rows accepted, {rejected:,} rejected.",
    "encode": "Encoded {encoded:,} users; {unchanged:,} were unchanged.",
    "evaluate": "Evaluated {model_version}. The full report is {report}",
    "export": "{model_version} is exported for the ranker.",
    "forget": "Forgot {forgotten:,} users, of whom {had_data:,} had data.",
    "ingest": "Read {rows:,} new rows: {accepted:,} accepted, {rejected:,} rejected.",
    "merge": "Added {rows:,} rows to the timelines.",
    "promote": "Redis serves {model_version}, and the live version is {live}.",
    "publish": "Wrote {written:,} vectors to Redis.",
    "recover": "Redis follows this warehouse again. The live version is {live}.",
    "refresh": "Encoded {encoded:,} users who clicked, and wrote {written:,} vectors to Redis.",
    "retire": "{retired} is no longer served.",
    "rollback": "The live version is {live} again.",
    "train": "{summary}",
    "upkeep": "Rewrote {files_rewritten:,} files, dropped {rows_dropped:,} rows and deleted {files_deleted:,} files.",
}


def summary(command: str, report: Report) -> str:
    # `[airflow] command` or an image may be a release with other fields. Its work is done, so the task must not fail.
    with contextlib.suppress(KeyError):
        if command == "plan":
            shards = len(report["shards"])
            return f"Shards with users to encode: {shards}." if shards else "Nobody needs encoding."
        if command == "backfill" and report["events_added"] is not None:
            return "This was a dry run: nothing was changed."
        if command == "models":
            return f"The live version is {report['live']}." if report["live"] else "No version is live yet."
        if command == "status":
            return _freshness(report)
        return TEMPLATES[command].format_map(report)
    return f"longhist {command} is done."


def _freshness(status: Report) -> str:
    for version, model in status["models"].items():
        if model["live"] and model["coverage"]:
            return (
                f"Nothing is overdue. The live version is {version}: {model['coverage']:.1%} of users have a vector, "
                f"with a median age of {model['median_vector_age_days']} days, the lag included."
            )
        if model["live"]:
            return f"Nothing is overdue. The live version is {version}, and no user has a vector yet."
    return "No model version is live, so the ranker gets no vectors."
