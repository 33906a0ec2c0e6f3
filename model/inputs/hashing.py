"""Strings as hashes. Python runs once for each distinct string of a call, and a text is split only when it is new."""

import zlib
from itertools import pairwise, repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longhist.model.inputs.ragged import Ints, Lists, offsets_of

MAX_CHARACTERS = 1024
MAX_TERMS = 64
BETWEEN_WORDS = r"[^\p{L}\p{M}\p{N}]+"
BETWEEN_ASCII_WORDS = "[^0-9A-Za-z]+"
KNOWN_TEXT_BYTES = 32 << 20
BYTES_BESIDE_A_TEXT = 150
"""Python's headers for a text and its hashes, and their entry in a dict."""

_ZERO = pa.scalar(0, pa.int32())


def stable_hash(strings: pa.Array, *, fold_case: bool = False, prefix: str = "") -> Ints:
    """CRC-32 of each string's UTF-8 bytes, or -1 for a null or empty one."""
    if strings.null_count == len(strings):
        return np.full(len(strings), -1)
    (distinct, codes), start = _distinct(strings), zlib.crc32(prefix.encode())
    hashes = [
        zlib.crc32((value.casefold() if fold_case else value).encode(), start) if value else -1 for value in distinct
    ]
    return np.array(hashes, np.int64)[codes]


def hashed_lists(lists: pa.Array, *, fold_case: bool = False) -> Lists:
    """The hashes of each list's first strings."""
    lengths = np.asarray(pc.coalesce(lists.value_lengths(), _ZERO), np.int64)
    if lengths.max(initial=0) > MAX_TERMS:
        lists, lengths = pc.list_slice(lists, 0, MAX_TERMS), lengths.clip(max=MAX_TERMS)
    return Lists.of_lengths(stable_hash(lists.flatten(), fold_case=fold_case), lengths)


def modulo(values: Ints, divisor: int) -> Ints:
    """Numpy divides by a constant with SIMD, but takes remainders one at a time, seven times as slowly."""
    return values - values // divisor * divisor


class TextHashes:
    """It remembers texts until they fill `max_bytes`, and then starts anew. Threads may share one."""

    def __init__(self, max_bytes: int = KNOWN_TEXT_BYTES) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._known: dict[str | None, bytes] = {}
        """A text's own hash and then its words', as int64."""

    def __len__(self) -> int:
        return len(self._known)

    def of(self, texts: pa.Array) -> tuple[Ints, Lists]:
        """Each text's `stable_hash`, and the hashes of its words."""
        (distinct, codes), known = _distinct(texts), self._known
        packed = list(map(known.get, distinct, repeat(b"")))
        if not all(packed):
            new = [text for text, found in zip(distinct, packed, strict=True) if not found]
            hashed = _hash_texts(pa.array(new, pa.string()))
            known.update(zip(new, hashed, strict=True))
            self._bytes += sum(len(text or "") for text in new) + sum(map(len, hashed)) + len(new) * BYTES_BESIDE_A_TEXT
            if self._bytes > self._max_bytes:
                self._known, self._bytes = {}, 0  # not cleared: other threads may be reading it
            packed = list(map(known.__getitem__, distinct))
        hashes = np.frombuffer(b"".join(packed), np.int64)
        sizes = np.fromiter(map(len, packed), np.int64, len(packed)) >> 3
        start = offsets_of(sizes)[codes]
        return hashes[start], Lists(hashes, start + 1, sizes[codes] - 1)


def _hash_texts(texts: pa.Array) -> list[bytes]:
    # Unicode's classes take 2 ms to compile, on every call.
    between = BETWEEN_ASCII_WORDS if pc.all(pc.string_is_ascii(texts), min_count=0).as_py() else BETWEEN_WORDS
    split = pc.split_pattern_regex(pc.utf8_normalize(texts, "NFKD"), between, max_splits=MAX_TERMS)
    words = hashed_lists(split, fold_case=True)
    packed = np.insert(words.values, words.start, stable_hash(texts)).tobytes()
    return [packed[start:stop] for start, stop in pairwise((8 * offsets_of(words.length + 1)).tolist())]


def _distinct(strings: pa.Array) -> tuple[list[str | None], Ints]:
    """The distinct strings, cut to length, and each string's place among them."""
    coded = strings.dictionary_encode(null_encoding="encode")
    distinct = coded.dictionary.to_numpy(zero_copy_only=False).tolist()
    if max(map(len, filter(None, distinct)), default=0) > MAX_CHARACTERS:
        distinct = [value and value[:MAX_CHARACTERS] for value in distinct]
    return distinct, np.asarray(coded.indices, np.int64)
