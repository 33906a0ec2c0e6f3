"""Histories, and the model that reads them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longhist.model.inference.retrieval import Retriever
    from longhist.model.inference.scorer import Scorer

__all__ = ["Retriever", "Scorer"]

_MODULES = {"Retriever": "retrieval", "Scorer": "scorer"}


def __getattr__(name: str) -> object:
    # Most commands need only histories and manifests, and torch takes a second to import.
    if name in _MODULES:
        return getattr(import_module(f"longhist.model.inference.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
