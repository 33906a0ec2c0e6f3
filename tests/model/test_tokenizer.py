"""The tokenizer against its rules, written out for one event at a time."""

import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from zlib import crc32

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_events import manifest_of

from longhist.model.inputs import hashing
from longhist.model.inputs.hashing import MAX_CHARACTERS, MAX_TERMS, TextHashes
from longhist.model.inputs.history import EVENT_SCHEMA
from longhist.model.inputs.keys import FEATURE, ITEM, LINE, TEXT, WORD, KeyIndex
from longhist.model.inputs.ragged import stable_order
from longhist.model.inputs.tokenizer import tokenize

STRINGS = st.none() | st.text("aB ß-é7", max_size=8) | st.sampled_from(["w " * 70, "é" * 1030, "é" * 1031])
FEATURES = st.none() | st.lists(STRINGS, max_size=3) | st.just([None, *map(str, range(70))])
EVENTS = st.fixed_dictionaries(
    dict.fromkeys(["query", "page", "device", "item_id", "text"], STRINGS)
    | dict.fromkeys(["context_features", "item_features"], FEATURES)
    | {"surface": st.sampled_from(["feed", "query"]), "text_embedding": st.sampled_from([None, None, [3, 4], [0, 0]])}
)


def hashes_of(strings, prefix=""):
    return [crc32((prefix + string[:MAX_CHARACTERS]).encode()) for string in (strings or [])[:MAX_TERMS] if string]


def words_of(text):
    pieces = re.split(r"[ -]+", unicodedata.normalize("NFKD", (text or "")[:MAX_CHARACTERS]))
    return hashes_of([piece[:MAX_CHARACTERS].casefold() for piece in pieces])


@settings(max_examples=60)
@given(st.lists(EVENTS, max_size=5), st.integers(0, 5))
def test_terms_and_keys_are_those_of_each_event_alone(events, cut):
    manifest = manifest_of(text_width=2)
    table = pa.Table.from_pylist([event | {"timestamp": 0} for event in events], EVENT_SCHEMA)
    fields, size = tokenize(pa.concat_tables([table[:cut], table[cut:]]), manifest), manifest.size
    bounds = np.append(fields.term_offsets, len(fields.term_rows))

    def assert_bag(number, features, words):
        terms = [(each % size.feature_rows, len(part) ** -0.5) for part in features for each in part]
        terms += [(size.feature_rows + each % size.word_rows, len(words) ** -0.5) for each in words]
        bag = slice(*bounds[number : number + 2])
        assert fields.term_rows[bag].tolist() == [row for row, _ in terms]
        assert fields.term_weights[bag].tolist() == [np.float32(weight) for _, weight in terms]

    for number, event in enumerate(events):
        labels = [hashes_of([event[name]], f"{name}=") for name in ("page", "device")]
        query, features, text = words_of(event["query"]), hashes_of(event["item_features"]), hashes_of([event["text"]])
        words = [] if event["text_embedding"] == [3, 4] else words_of(event["text"])
        assert_bag(number, [*labels, hashes_of(event["context_features"])], query)
        assert_bag(len(events) + number, [features], words)

        line = [(text[0] + sum(features)) % 2**32] if text and features else []
        keys = {ITEM: hashes_of([event["item_id"]]), TEXT: text, LINE: line, FEATURE: features}
        keys[WORD] = words + query * (event["surface"] == "query")
        found = fields.keys.values[slice(*fields.keys.offsets[number : number + 2])]
        assert found.tolist() == [kind << 32 | each for kind, hashes in keys.items() for each in hashes]


def test_text_that_was_seen_is_not_split_again(monkeypatch):
    split, hash_texts, texts = [], hashing._hash_texts, TextHashes()
    monkeypatch.setattr(hashing, "_hash_texts", lambda new: split.append(new.to_pylist()) or hash_texts(new))
    for some in (["red shoe", "hat", "red shoe"], ["hat"], ["hat", "sock", "red shoe"]):
        texts.of(pa.array(some))
    assert split == [["red shoe", "hat"], ["sock"]]


def test_known_texts_stay_bounded_and_right_while_threads_share_them():
    texts = TextHashes(max_bytes=20_000)

    def is_right(seed):
        some = [f"item {number}" for number in np.random.default_rng(seed).integers(1000, size=40)]
        whole, words = texts.of(pa.array(some))
        return whole.tolist() == hashes_of(some) and words.sums().tolist() == [sum(words_of(each)) for each in some]

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(200)))
    assert len(texts) < 300


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 300)), max_size=60), st.integers(0, 60))
def test_index_finds_the_keys_that_it_has_and_no_others(pairs, held):
    asked = np.array([-1, *(kind << 32 | low for kind, low in pairs)])
    keys = [*sorted(set(asked[1:held].tolist())), 2**63 - 1]
    expected = [keys.index(key) if key in keys else len(keys) - 1 for key in asked]
    assert KeyIndex(np.array(keys)).rows(asked).tolist() == expected


@given(st.lists(st.integers(0, 5) | st.sampled_from([2**57, 2**60, 2**63 - 1]), max_size=40))
def test_stable_order_holds_for_values_of_any_size(values):
    values *= 30
    assert stable_order(np.array(values, np.int64)).tolist() == sorted(range(len(values)), key=values.__getitem__)
