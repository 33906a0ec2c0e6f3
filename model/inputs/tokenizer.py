"""Events as numbers. Everything is hashed, so a new item or word needs no vocabulary.

Python runs once for each distinct id, feature or word, and never for each event.
"""

import logging
import zlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longhist.model.inputs.history import HOUR, Ints, micros_of
from longhist.model.inputs.keys import CounterKeys, keys_of
from longhist.model.manifest import Manifest

log = logging.getLogger(__name__)

Floats = NDArray[np.float32]
Terms = tuple[Ints, Ints, Floats]
"""For each term: its event, its hash and its weight."""

MAX_CHARACTERS = 1024
MAX_TERMS = 64
MAX_POSITION = 32
BETWEEN_WORDS = r"[^\p{L}\p{M}\p{N}]+"
BETWEEN_ASCII_WORDS = "[^0-9A-Za-z]+"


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
    column = {name: events[name].combine_chunks() for name in events.column_names}
    text_embedding = _unit_vectors(column["text_embedding"], manifest.text_width)
    text = pc.if_else(text_embedding.any(axis=1), None, column["text"])
    context = [_values(column["page"], "page="), _values(column["device"], "device=")]
    context.append(_features(column["context_features"]))
    query, features, words = _words(column["query"]), _features(column["item_features"]), _words(text)
    parts = [
        *((event, hashes % size.feature_rows, weight) for event, hashes, weight in context),
        _placed(query, 0, size.feature_rows, size.word_rows),
        _placed(features, count, 0, size.feature_rows),
        _placed(words, count, size.feature_rows, size.word_rows),
    ]
    bags, rows, weights = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(bags, kind="stable")
    ids = stable_hash(column["item_id"])[:, None]
    position = np.asarray(pc.fill_null(column["position"], 1), np.int64).clip(1, MAX_POSITION) - 1
    surface, times, keys = surface_numbers(events, manifest), micros_of(column["timestamp"]), None
    if with_keys and (size.counter_cells or size.factors):
        # A search is about its query. An ad's query belongs to its request, and a candidate has none.
        searched = np.array([kind == "organic" for kind in manifest.surfaces.values()])[surface[query[0]]]
        all_words = np.r_[words[0], query[0][searched]], np.r_[words[1], query[1][searched]]
        contexts = stable_hash(column["page"]) + surface
        keys = keys_of(ids[:, 0], stable_hash(column["text"]), features[:2], all_words, contexts, times)
    return Fields(
        surface=surface,
        hour=times // HOUR % 24,
        position=position * manifest.variant.position_debiasing,
        id_rows=np.where(ids < 0, -1, np.hstack([ids, ids * 40_503 >> 16]) % size.id_rows),
        term_rows=rows[order],
        term_weights=weights[order],
        term_offsets=np.searchsorted(bags[order], np.arange(2 * count)),
        text_embedding=text_embedding,
        keys=keys,
    )


def surface_numbers(events: pa.Table, manifest: Manifest) -> Ints:
    """Each event's place among the model's surfaces."""
    return np.array(pc.index_in(events["surface"], pa.array(list(manifest.surfaces), pa.string())), np.int64)


def stable_hash(strings: pa.Array, *, fold_case: bool = False, prefix: str = "") -> Ints:
    """CRC-32 of each string's UTF-8 bytes, or -1 for a null or empty one."""
    if strings.null_count == len(strings):
        return np.full(len(strings), -1)
    coded = _clipped(strings).dictionary_encode(null_encoding="encode")
    start = zlib.crc32(prefix.encode())
    hashes = [
        zlib.crc32((value.casefold() if fold_case else value).encode(), start) if value else -1
        for value in coded.dictionary.to_pylist()
    ]
    return np.take(np.array(hashes, np.int64), np.asarray(coded.indices, np.int64))


def _clipped(strings: pa.Array) -> pa.Array:
    too_long = (pc.max(pc.binary_length(strings)).as_py() or 0) > MAX_CHARACTERS
    return pc.utf8_slice_codeunits(strings, 0, MAX_CHARACTERS) if too_long else strings


def _values(strings: pa.Array, prefix: str) -> Terms:
    return _weighted(np.arange(len(strings)), stable_hash(strings, prefix=prefix))


def _features(lists: pa.Array, *, fold_case: bool = False) -> Terms:
    lengths = np.asarray(pc.fill_null(pc.list_value_length(lists), 0), np.int64)
    if lengths.max(initial=0) > MAX_TERMS:
        lists, lengths = pc.list_slice(lists, 0, MAX_TERMS), lengths.clip(max=MAX_TERMS)
    return _weighted(np.repeat(np.arange(len(lists)), lengths), stable_hash(lists.flatten(), fold_case=fold_case))


def _words(texts: pa.Array) -> Terms:
    coded = _clipped(texts).dictionary_encode(null_encoding="encode")
    # Unicode's classes take 2 ms to compile, on every call.
    between = (
        BETWEEN_ASCII_WORDS if pc.all(pc.string_is_ascii(coded.dictionary), min_count=0).as_py() else BETWEEN_WORDS
    )
    words = pc.split_pattern_regex(pc.utf8_normalize(coded.dictionary, "NFKD"), between, max_splits=MAX_TERMS)
    text, hashes, weights = _features(words, fold_case=True)
    # Each distinct text was split once. Hand its words to every event that has it.
    offsets, codes = np.searchsorted(text, np.arange(len(words) + 1)), np.asarray(coded.indices)
    event, term = spans(offsets[codes], offsets[codes + 1])
    return event, hashes[term], weights[term]


def spans(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Ranges laid end to end: for each element, which range it is of, and its value."""
    lengths = stops - starts
    span = np.repeat(np.arange(len(lengths)), lengths)
    return span, np.arange(len(span)) + (stops - np.cumsum(lengths))[span]


def _weighted(event: Ints, hashes: Ints) -> Terms:
    """A long text weighs as much as a short one."""
    event, hashes = event[hashes >= 0], hashes[hashes >= 0]
    return event, hashes, (np.bincount(event)[event] ** -0.5).astype(np.float32)


def _placed(terms: Terms, first_bag: int, first_row: int, rows: int) -> Terms:
    event, hashes, weights = terms
    return first_bag + event, first_row + hashes % rows, weights


def _unit_vectors(lists: pa.Array, width: int) -> Floats:
    """One value that is not finite would poison every user in the batch, so such an embedding is left out."""
    vectors = np.zeros((len(lists), width), np.float32)
    if width and lists.null_count < len(lists):
        lengths = np.asarray(pc.fill_null(pc.list_value_length(lists), 0))
        given = np.asarray(lists.filter(lengths == width).flatten(), np.float64).reshape(-1, width)
        norms = np.linalg.norm(given, axis=1, keepdims=True)
        usable = np.isfinite(norms) & (norms > 0)
        vectors[lengths == width] = np.divide(given, norms, out=np.zeros_like(given), where=usable)
        if unusable := np.count_nonzero(lengths) - usable.sum():
            log.warning("%d text embeddings are not %d finite numbers. Their words stand in.", unusable, width)
    return vectors
