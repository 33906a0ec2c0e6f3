"""The report as one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jinja2

from longhist.jobs.evaluation.measure import ARCHITECTURES
from longhist.jobs.evaluation.ranker import PREDICTION
from longhist.jobs.evaluation.report import Report
from longhist.jobs.evaluation.retrieval import RecallReport


@dataclass(frozen=True)
class Axis:
    ticks: list[float]

    @classmethod
    def covering(cls, values: Iterable[float]) -> Self:
        """Round numbers that span the values and zero."""
        low, *_, high = sorted([0, *values])
        rough = (high - low) / 5 or 1
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= rough)
        first = math.floor(low / step)
        return cls([round(step * number, 12) for number in range(first, max(math.ceil(high / step), first + 1) + 1)])

    def at(self, value: float) -> str:
        return f"{100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2f}%"


def render(report: Report | RecallReport) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    environment.filters["show"] = format
    environment.globals.update(Axis=Axis, architectures=ARCHITECTURES, prediction=PREDICTION)
    return environment.get_template("lift.html" if isinstance(report, Report) else "recall.html").render(report=report)
