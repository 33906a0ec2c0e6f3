"""The `[evaluate]` table: the ranker that a model is measured against."""

from longhist.jobs.config.section import Location, Section


class EvaluateConfig(Section):
    features: Location | None = None
