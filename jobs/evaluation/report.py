"""What an evaluation found. It holds totals only: no user, query or item."""

from dataclasses import dataclass
from datetime import datetime

from longhist.jobs.evaluation.metrics import Lift, Quality

FORMAT_VERSION = 1
SUSPICIOUS_AUC = 0.995


@dataclass(frozen=True, kw_only=True)
class Report:
    format_version: int = FORMAT_VERSION
    model_version: str
    report: str = ""  # where the page is; the JSON lies beside it
    surface: str
    trained_until: datetime | None
    fitted_on: tuple[datetime, datetime]
    tested_on: tuple[datetime, datetime]
    baseline_features: str  # "built-in counters", or the table's file name
    lift: Lift
    baseline: Quality
    with_model: Quality
    by_history: dict[str, Lift]
    by_identity: dict[str, Lift]
    by_vector_age: dict[str, Lift]
    ablations: dict[str, Lift]
    vector_adds: Lift | None  # to the recent events alone
    share_of_ceiling: float | None
    importances: dict[str, float]
    notes: list[str]

    @property
    def verdict(self) -> str:
        if self.lift.low > 0:
            return "The model improves the ranker."
        return "The model makes the ranker worse." if self.lift.high < 0 else "The lift cannot be told from zero."

    def __str__(self) -> str:
        lift, before, after = self.lift, self.baseline, self.with_model
        lines = {
            "lift, %": lift,
            "log loss": f"{before.log_loss:.4f} -> {after.log_loss:.4f}",
            "AUC": f"{before.auc:.4f} -> {after.auc:.4f}",
            "baseline": f"CatBoost on {self.baseline_features}",
            "tested on": f"{lift.impressions:,} impressions, {lift.clicks:,} clicks, {lift.users:,} users",
            **self.ablations,
            "report": self.report,
        }
        width = max(map(len, lines))
        table = [f"  {name:<{width}}  {value}" for name, value in lines.items()]
        return "\n".join([f"{self.model_version} on {self.surface}. {self.verdict}", *table, *self.notes])
