"""Each format, up to the point where Spark takes over: every row comes out, or is a reject, or its file has a cause."""

import bz2
import csv
import gzip
import io
import json
import os
import uuid
import zlib
from datetime import UTC, datetime
from decimal import Decimal

import cramjam
import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from log_reading import listed, read
from pyarrow import orc

from longhist.jobs.errors import UsageError
from longhist.jobs.ingest.logs import batches, jsonlines, reader
from longhist.jobs.ingest.logs.log_file import Split

ROWS = [{"puid": str(number), "item_id": f"é{number}"} for number in range(300)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
FUZZED = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150)))


@pytest.fixture(scope="module")
def put(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")

    def put(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return put


def hadoop_blocks(compress):
    """Two blocks, the second of them in two chunks."""
    blocks = [[LINES[:1000]], [LINES[1000:3001], LINES[3001:]]]
    return b"".join(
        sum(map(len, chunks)).to_bytes(4)
        + b"".join(len(each).to_bytes(4) + each for each in map(bytes, map(compress, chunks)))
        for chunks in blocks
    )


COMPRESSED = {
    "members.json.gz": gzip.compress(LINES[:999]) + gzip.compress(LINES[999:]),
    "a.json.bz2": bz2.compress(LINES),
    "a.json.deflate": zlib.compress(LINES),
    "a.json.zstd": bytes(cramjam.zstd.compress(LINES)),
    "frame.json.lz4": bytes(cramjam.lz4.compress(LINES)),
    "frame.json.snappy": bytes(cramjam.snappy.compress(LINES)),
    "hadoop.json.lz4": hadoop_blocks(lambda chunk: cramjam.lz4.compress_block(chunk, store_size=False)),
    "hadoop.json.snappy": hadoop_blocks(cramjam.snappy.compress_raw),
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_file_is_read_whole_or_refused_if_cut_off(put, name):
    assert read(put(name, COMPRESSED[name])).rows == ROWS
    assert "cut off" in read(put(name, COMPRESSED[name][:-20])).cause


def test_compression_can_be_stated_and_is_asked_for_when_it_is_not(put):
    file = put("firehose-1-2026", gzip.compress(LINES))
    assert read(file, format="jsonl", compression="gzip").rows == ROWS
    assert all("`compression`" in read(file, format=format).cause for format in ("jsonl", "csv"))


@pytest.mark.parametrize("gap", ["", " ", ",", "\r\n", "\n\x1e", "\ufeff"])
def test_objects_are_read_whatever_lies_between_them(put, monkeypatch, gap):
    monkeypatch.setattr(jsonlines, "MAX_ROW_CHARS", 100)
    found = read(put("a.json", gap.join(map(json.dumps, ROWS))))
    assert (found.rows, found.rejects) == (ROWS, [])


@pytest.mark.parametrize("gap", ["", "\n"])
@pytest.mark.parametrize("padding", range(0, 100, 9))
def test_broken_or_overlong_object_costs_only_itself(put, monkeypatch, gap, padding):
    monkeypatch.setattr(jsonlines, "MAX_ROW_CHARS", 100)
    objects = list(map(json.dumps, ROWS[:9]))
    objects[3:3], objects[7:7] = ['{"puid": oops}'], [json.dumps({"puid": "x" * (250 + padding)})]
    found = read(put("a.json", gap.join(objects)))
    assert found.rows == ROWS[:9]
    assert [reason for reason, _ in found.rejects] == [jsonlines.NOT_JSON, jsonlines.TOO_LONG]


ODD_VALUES = {
    "object": '{"a": 1}',
    "list": '[1, {"a": [2]}]',
    "deep": '{"a":' * 600 + "1" + "}" * 600,
    "wide": json.dumps(dict.fromkeys(map(str, range(2000)), 1)),
}


@pytest.mark.parametrize(
    "odd", [*ODD_VALUES.values(), '"\\ud83d"', "[]", "true"], ids=[*ODD_VALUES, "half", "empty", "flag"]
)
def test_field_that_no_mapping_reads_costs_nothing(put, odd):
    lines = [
        f'{{"puid": 1, "other": {value}, "ad": {{"id": 7, "utm": {value}}}}}' for value in ('"x"', odd, '{"b": 1}')
    ]
    found = read(put("a.json", "\n".join(lines)), columns={"item_id": "ad.id"})
    assert found.rows == [{"puid": "1", "ad": {"id": "7"}}] * 3


@pytest.mark.parametrize("odd", ODD_VALUES)
@pytest.mark.parametrize("line", ['{"puid": %s, "ad": {"id": 7}}', '{"puid": 1, "ad": {"id": %s}}'])
def test_value_of_another_type_costs_its_row(put, line, odd):
    found = read(put("a.json", f"{line % ODD_VALUES[odd]}\n{line % 7}"), columns={"item_id": "ad.id"})
    assert [row["ad"] for row in found.rows] == [{"id": "7"}]
    assert ["type differs" in reason for reason, _ in found.rejects] == [True]


def test_nesting_too_deep_to_parse_costs_its_row(put):
    found = read(put("a.json", '{"puid": 1}\n' + '{"a":' * 50_000 + "1" + "}" * 50_000 + '\n{"puid": 2}'))
    assert (found.column("puid"), len(found.rejects)) == (["1", "2"], 1)


def test_json_values_keep_their_text_and_bend_to_their_fields_type(put):
    lines = [
        '{"PUID": 9007199254740993, "timestamp": 1767261600.25, "clicked": true, "item_features": ["a", "b"]}',
        '{"puid": NaN, "clicked": false, "item_features": ["c"], "text": "caf\\u00e9 \\ud83d", "device": {"os": "x"}}',
        '{"puid": "3", "clicked": 1, "item_features": "d"}',
    ]
    assert read(put("a.json", "\n".join(lines))).rows == [
        {"puid": "9007199254740993", "timestamp": "1767261600.25", "clicked": True, "item_features": ["a", "b"]},
        {"clicked": False, "item_features": ["c"], "text": "café ?"},
        {"puid": "3", "clicked": True, "item_features": ["d"]},
    ]


@pytest.mark.parametrize(("name", "by"), [("a.tsv", "\t"), ("a.csv", ";"), ("a.txt", "\x01")])
def test_file_with_no_header_loses_no_row(put, name, by):
    text = "".join(by.join(row) + "\n" for row in (["cut"], ["1", "2,5", "a"], ["2", "", "b"], ["3", "3,5", "c"]))
    found = read(put(name, text), header=False, columns={"puid": "_c0", "item_id": "_c2"})
    assert (found.column("_c0"), found.column("_c2"), len(found.rejects)) == (["1", "2", "3"], ["a", "b", "c"], 1)


def test_sparks_escapes_are_read_when_stated_and_never_guessed_at(put):
    file = put("a.csv", 'puid,text\n1,"55\\" TV, \\\\ new"\n2,C:\\dir\n\\N,"\\"best\\""\n')
    assert read(file, escape="\\").rows == [
        {"puid": "1", "text": '55" TV, \\ new'},
        {"puid": "2", "text": "C:\\dir"},
        {"puid": "\\N", "text": '"best"'},
    ]
    assert "escape = " in read(file).cause
    assert read(put("a.csv", 'puid,text\n1,"C:\\"\n2,"a \\""b"""\n')).column("text") == ["C:\\", 'a \\"b"']


def test_two_stray_quotes_cannot_hide_the_rows_between_them(put):
    rows = ["puid,timestamp,text", '"0,2026-01-01 10:00,a', "1,2026-01-01 10:00,a", "cut", '"3,2026-01-01 10:00,a']
    assert "swallows" in read(put("a.csv", "\n".join(rows))).cause
    letter = 'puid,timestamp,text\n1,1767261600,"Hello\nsince 2026-01-01, hoses, lamps and mugs\nare\ncheap"'
    assert len(read(put("a.csv", letter)).rows) == 1


def test_blank_cell_is_null(put):
    assert read(put("a.csv", 'puid,text,page\n1,,""\n')).rows == [{"puid": "1"}]


def write_avro(file, rows, fields, **options):
    with file.open("wb") as stream:
        schema = {"type": "record", "name": "row", "fields": [{"name": k, "type": v} for k, v in fields.items()]}
        fastavro.writer(stream, schema, rows, codec="snappy", **options)
    return file


def test_avro_values_are_read_as_their_usual_text(put):
    user, time = uuid.uuid5(uuid.NAMESPACE_DNS, "a"), datetime(2026, 1, 1, tzinfo=UTC)
    fields = {
        "puid": {"type": "fixed", "name": "id", "size": 16},
        "timestamp": {"type": "long", "logicalType": "timestamp-millis"},
        "item_id": ["null", {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}],
        "item_features": {"type": "map", "values": "long"},
    }
    row = {"puid": user.bytes, "timestamp": time, "item_id": Decimal("42.00"), "item_features": {"a": 1}}
    file = write_avro(put("a.avro", b""), [row], fields)
    assert read(file).rows == [
        {"puid": str(user), "timestamp": time.isoformat(), "item_id": "42.00", "item_features": {"a": "1"}}
    ]
    assert "cut off" in read(put("a.avro", file.read_bytes()[:-20])).cause


def test_int96_is_an_instant_at_any_depth(put):
    time = datetime(2026, 1, 1, 10, tzinfo=UTC)
    file = put("a.parquet", b"")
    pq.write_table(
        pa.table({"other": [[time]], "at": [{"times": [time]}]}),
        file,
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    assert read(file, columns={"timestamp": "at.times[0]"}).rows == [{"at": {"times": [time]}}]


def test_parquet_page_that_fails_its_checksum_is_refused(put):
    file = put("a.parquet", b"")
    pq.write_table(
        pa.table({"puid": ["right"]}), file, compression="none", write_page_checksum=True, write_statistics=False
    )
    assert "damaged" in read(put("a.parquet", file.read_bytes().replace(b"right", b"wrong"))).cause


@pytest.mark.parametrize("splits", [2, 7, 40])
@pytest.mark.parametrize("name", ["split.csv", "split.json", "split.parquet", "split.orc", "split.avro"])
def test_splits_of_a_file_hold_each_row_once(put, name, splits):
    table = pa.Table.from_pylist(ROWS)
    file = put(
        name, LINES if name.endswith("json") else "puid,item_id\r\n" + "\r\n".join(",".join(r.values()) for r in ROWS)
    )
    if name.endswith("parquet"):
        pq.write_table(table, file, row_group_size=70)
    if name.endswith("orc"):
        orc.write_table(table, file, stripe_size=512, batch_size=50)
    if name.endswith("avro"):
        write_avro(file, ROWS, {"puid": "string", "item_id": "string"}, sync_interval=200)
    assert read(file, splits=splits).rows == ROWS


@pytest.mark.parametrize(("name", "write"), [("wide.parquet", pq.write_table), ("wide.orc", orc.write_table)])
def test_batches_are_bounded_by_bytes_though_the_first_rows_are_narrow(put, monkeypatch, name, write):
    monkeypatch.setattr(batches, "BATCH_BYTES", 1 << 20)
    write(pa.table({"text": ["x"] * 100 + ["x" * 60_000] * 100}), path := put(name, b""))
    (file,) = map(reader.examine, listed(path))
    sizes = [rows.nbytes for rows in reader.read(file, file.layout.types, Split())]
    assert sum(sizes) > 6e6
    assert max(sizes) < 1.1 * 2**20


def test_glob_takes_partition_folders_and_passes_over_markers(tmp_path):
    root = tmp_path / "logs [2026]"
    kept = ["_dt=1/a.csv", "a#1?.csv", "b/c/d.csv", "b/e.csv"]
    for name in [*kept, "_temporary/a.csv", "b/_SUCCESS", "b/.e.csv.crc", "b/f.csv.tmp"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")
    expected = {
        "": kept,
        "/**": kept,
        "/**/*.csv": kept,
        "/*/*.csv": kept[::3],
        "/[b]": kept[2:],
        "/a**": kept[1:2],
        "/none": [],
    }
    assert {pattern: [file.below_root for file in listed(f"{root}{pattern}")] for pattern in expected} == expected
    assert [file.below_root for file in listed(root / "_temporary/*")] == ["a.csv"]


def test_hudi_table_is_refused_since_its_folder_keeps_old_versions(tmp_path):
    (tmp_path / ".hoodie").mkdir()
    (tmp_path / "a.parquet").write_text("")
    with pytest.raises(UsageError, match=r"Hudi.*`table`"):
        listed(tmp_path)


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "A", "b", "", "\ud800", "a.b"]), inner)
    ),
    max_leaves=6,
)
fields = st.dictionaries(st.sampled_from(["ad", "AD", "text", "clicked", "item_features", "tags", "other"]), values)
edits = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 3), st.sampled_from(list(b'"\\{}[],;\t\r\0\xff\xc3 a1'))), max_size=3
)
NESTED = {"item_id": "ad.a", "page": "ad.b[0].a", "context_features": "explode(tags)"}


def damaged(line, edits):
    for share, length, byte in edits:
        at = int(share * len(line))
        line = line[:at] + bytes([byte]) + line[at + length :]
    return line


@FUZZED
@given(st.lists(fields, min_size=1, max_size=6), st.sampled_from(["\n", ""]))
def test_any_objects_each_become_a_row_or_a_reject(put, objects, gap):
    found = read(
        put("fuzz.json", gap.join(json.dumps(each | {"puid": at}) for at, each in enumerate(objects))), columns=NESTED
    )
    assert (found.cause, found.count) == (None, len(objects))
    plain = {str(at) for at, each in enumerate(objects) if each.keys() <= {"other"}}
    assert plain <= set(found.column("puid"))


@FUZZED
@given(st.lists(st.tuples(fields, edits), max_size=6))
def test_any_damage_to_json_lines_costs_only_those_lines(put, lines):
    lines = [({}, []), *lines, ({}, [])]
    text = b"\n".join(
        damaged(json.dumps({"puid": at, "other": each}).encode(), edits) for at, (each, edits) in enumerate(lines)
    )
    found = read(put("fuzz.json", text))
    assert found.cause is None
    assert found.count >= len(lines) - sum(len(edits) > 2 for _, edits in lines)
    assert {str(at) for at, (_, edits) in enumerate(lines) if not edits} <= set(found.column("puid"))


cells = st.text(st.sampled_from('a1 é,;\t|"\\\n'), max_size=6)


@FUZZED
@given(st.lists(st.tuples(cells, cells), max_size=6), st.sampled_from(",;\t|"), st.booleans())
def test_any_csv_that_is_well_written_reads_back(put, rows, delimiter, escaped):
    text = io.StringIO()
    escapes = {"escapechar": "\\", "doublequote": False, "quoting": csv.QUOTE_ALL} if escaped else {}
    csv.writer(text, delimiter=delimiter, **escapes).writerows(
        [("text", "puid", "page"), *((a, "u", b) for a, b in rows)]
    )
    found = read(put("fuzz.csv", text.getvalue()), escape="\\" if escaped else None)
    assert (found.cause, found.rejects) == (None, [])
    assert [(row.get("text", ""), row.get("page", "")) for row in found.rows] == rows


@FUZZED
@given(st.lists(edits, min_size=1, max_size=8), st.sampled_from(["{},2026-01-01 10:00,ad", '{},1767261600,"a, b"']))
def test_any_damage_to_csv_rows_costs_only_those_rows_or_refuses_the_file(put, lines, row):
    text = b"\n".join(
        [b"puid,timestamp,text", *(damaged(row.format(at).encode(), edits) for at, edits in enumerate(lines))]
    )
    found = read(put("fuzz.csv", text))
    if not found.cause:
        assert {str(at) for at, edits in enumerate(lines) if not edits} <= set(found.column("puid"))
