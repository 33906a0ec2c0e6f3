"""Histories, and the model that reads them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longhist.model.inference.scorer import Scorer

__all__ = ["Scorer"]


def __getattr__(name: str) -> object:
    # Most commands need only histories and manifests, and torch takes a second to import.
    if name == "Scorer":
        from longhist.model.inference.scorer import Scorer

        return Scorer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
