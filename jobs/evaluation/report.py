"""What an evaluation found. It holds totals only: no user, query or item."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from longhist.jobs.evaluation.metrics import Lift, Quality
from longhist.jobs.evaluation.verdicts import Verdict

FORMAT_VERSION = 1
SUSPICIOUS_AUC = 0.995


@dataclass(frozen=True)
class HistoryRead:
    """What comes of an offline encoder that reads at most `max_tokens`."""

    max_tokens: int
    tokens_per_user: float  # its cost
    lift: Lift
    vector_adds: Lift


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
    vector_adds: Lift | None  # to the baseline with a prediction from recent events alone
    lift: Lift
    gate: Verdict | None = None
    baseline: Quality
    with_model: Quality
    by_history_read: list[HistoryRead]
    in_place_of_counters: dict[str, Lift]  # over a ranker with no user counters
    by_history: dict[str, Lift]
    by_identity: dict[str, Lift]
    by_vector_age: dict[str, Lift]
    by_time_since_training: dict[str, Lift]
    older_versions: dict[str, Lift]  # each one's lift minus this version's
    ablations: dict[str, Lift]
    share_of_ceiling: float | None
    importances: dict[str, float]
    notes: list[str]

    @property
    def vector_verdict(self) -> str:
        assert self.vector_adds
        if self.vector_adds.low > 0:
            return "The long history pays."
        return "The ranker does better without it." if self.vector_adds.high < 0 else "That cannot be told from zero."

    def __str__(self) -> str:
        lift, before, after = self.lift, self.baseline, self.with_model
        adds = self.vector_adds
        opening = [f"The cached vector adds {adds} points of lift. {self.vector_verdict}"] if adds else []
        overall = {
            "lift, %": lift,
            "log loss": f"{before.log_loss:.4f} -> {after.log_loss:.4f}",
            "AUC": f"{before.auc:.4f} -> {after.auc:.4f}",
            "baseline": f"CatBoost on {self.baseline_features}",
            "tested on": f"{lift.impressions:,} impressions, {lift.clicks:,} clicks, {lift.users:,} users",
        }
        by_history_read = {
            f"{read.max_tokens:,} tokens": f"{read.vector_adds}, for {read.tokens_per_user:,.0f} tokens a user"
            for read in self.by_history_read
        }
        return "\n".join(
            [
                *opening,
                *section(f"{self.model_version} on {self.surface}. {lift.verdict}", overall),
                *section("What the vector adds, by history read", by_history_read),
                *section("Lift in place of the user counters", self.in_place_of_counters),
                *section("Lift by the vector's age", self.by_vector_age),
                *section("Change in lift with an older model", self.older_versions),
                *section("Lift of each architecture", self.ablations),
                *self.notes,
                *closing(self.gate, self.report),
            ]
        )


def section(title: str, rows: Mapping[str, object]) -> list[str]:
    width = max(map(len, rows), default=0)
    return [title, *(f"  {name:<{width}}  {value}" for name, value in rows.items())] if rows else []


def closing(gate: Verdict | None, page: str) -> list[str]:
    return [*([str(gate)] if gate else []), f"The report is {page}"]
