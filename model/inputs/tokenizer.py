"""Events as numbers. Everything is hashed, so a new item or word needs no vocabulary."""

import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.model.inputs.hashing import MAX_TERMS, TextHashes, hashed_lists, modulo, stable_hash
from longhist.model.inputs.history import HOUR, Ints, looked_up, micros_of
from longhist.model.inputs.keys import CounterKeys, keys_of
from longhist.model.inputs.ragged import Lists, interleaved, offsets_of
from longhist.model.manifest import Manifest, Size

log = logging.getLogger(__name__)

Floats = NDArray[np.float32]

COLUMNS = (
    *("timestamp", "surface", "query", "page", "device", "context_features"),
    *("item_id", "text", "position", "item_features", "text_embedding"),
)
"""Those that `tokenize` reads."""
MAX_POSITION = 32
TERM_WEIGHTS = (np.arange(MAX_TERMS + 1).clip(1) ** -0.5).astype(np.float32)
"""By the number of words or features in a column, so that a long text weighs as much as a short one."""

_TEXTS = TextHashes()
_TOP = pa.scalar(1, pa.int32())


@dataclass(frozen=True)
class Fields:
    """What some events say of their request and their item. Clicks and gaps depend on the cutoff: see `Tokens`."""

    surface: Ints
    hour: Ints
    position: Ints
    """0 for the top position, and where there is none."""
    id_rows: Ints
    """Two for each event, so that few items share both. -1 where there is no id."""
    term_rows: Ints
    term_weights: Floats
    term_offsets: Ints
    """Where each bag of terms starts: every event's context, and then every event's item."""
    text_embedding: Floats
    """Of length 1, or 0 where the words stand in."""
    keys: CounterKeys | None
    """None for a model that has no counters and no factors."""


def tokenize(events: pa.Table, manifest: Manifest, *, with_keys: bool = True) -> Fields:
    size, count = manifest.size, len(events)
    text_embedding = _unit_vectors(events["text_embedding"], manifest.text_width)
    ids, pages, texts = stable_hash(_column(events, "item_id")), _column(events, "page"), events["text"]
    if is_embedded := text_embedding.any():
        texts = pc.if_else(text_embedding.any(axis=1), None, texts)

    # The contexts' lists come first and the items' after them, so that both are hashed in one call.
    features = hashed_lists(_joined(events["context_features"], events["item_features"]))
    text_hashes, words = _TEXTS.of(_joined(events["query"], texts))
    labels = [stable_hash(pages, prefix="page="), stable_hash(_column(events, "device"), prefix="device=")]
    term_rows, term_weights, term_offsets = _terms(labels, features, words, size)

    surface, times, keys = surface_numbers(events, manifest), micros_of(events["timestamp"]), None
    if with_keys and (size.counter_cells or size.factors):
        # A search is about its query. An ad's query belongs to its request, and a candidate has none.
        searched = words[:count].only(np.array([kind == "organic" for kind in manifest.surfaces.values()])[surface])
        whole_texts = stable_hash(_column(events, "text")) if is_embedded else text_hashes[count:]
        contexts = stable_hash(pages) + surface
        keys = keys_of(ids, whole_texts, features[count:], [words[count:], searched], contexts, times)
    position = np.asarray(pc.coalesce(events["position"], _TOP), np.int64).clip(1, MAX_POSITION) - 1
    id_rows = modulo(np.stack([ids, ids * 40_503 >> 16], 1), size.id_rows)
    id_rows[ids < 0] = -1
    return Fields(
        surface=surface,
        hour=modulo(times // HOUR, 24),
        position=position * manifest.variant.position_debiasing,
        id_rows=id_rows,
        term_rows=term_rows,
        term_weights=term_weights,
        term_offsets=term_offsets,
        text_embedding=text_embedding,
        keys=keys,
    )


def surface_numbers(events: pa.Table, manifest: Manifest) -> Ints:
    """Each event's place among the model's surfaces."""
    return looked_up(events["surface"], {name: number for number, name in enumerate(manifest.surfaces)})


def _terms(labels: list[Ints], features: Lists, words: Lists, size: Size) -> tuple[Ints, Floats, Ints]:
    """The rows, weights and offsets of `Fields`. Only a context has labels: its page and its device."""
    count = len(labels[0])
    features = features.with_values(modulo(features.values, size.feature_rows))
    words = words.with_values(modulo(words.values, size.word_rows) + size.feature_rows)
    contexts = [Lists.of_singles(hashes).with_values(modulo(hashes, size.feature_rows)) for hashes in labels]
    contexts += [features[:count], words[:count]]
    items = [features[count:], words[count:]]
    rows, lengths = map(np.concatenate, zip(interleaved(contexts), interleaved(items), strict=True))
    starts, first_item = offsets_of(lengths), count * len(contexts)
    bag_starts = np.concatenate([starts[: first_item : len(contexts)], starts[first_item : -1 : len(items)]])
    return rows, TERM_WEIGHTS[lengths].repeat(lengths), bag_starts


def _column(events: pa.Table, name: str) -> pa.Array:
    return events[name].combine_chunks()


def _joined(first: pa.ChunkedArray, second: pa.ChunkedArray) -> pa.Array:
    return pa.chunked_array(first.chunks + second.chunks, first.type).combine_chunks()


def _unit_vectors(lists: pa.ChunkedArray, width: int) -> Floats:
    """One value that is not finite would poison every user in the batch, so such an embedding is left out."""
    vectors = np.zeros((len(lists), width), np.float32)
    if width and lists.null_count < len(lists):
        lengths = np.asarray(pc.fill_null(pc.list_value_length(lists), 0))
        given = np.asarray(pc.list_flatten(lists.filter(lengths == width)), np.float64).reshape(-1, width)
        norms = np.linalg.norm(given, axis=1, keepdims=True)
        usable = np.isfinite(norms) & (norms > 0)
        vectors[lengths == width] = np.divide(given, norms, out=np.zeros_like(given), where=usable)
        if unusable := np.count_nonzero(lengths) - usable.sum():
            log.warning("%d text embeddings are not %d finite numbers. Their words stand in.", unusable, width)
    return vectors
