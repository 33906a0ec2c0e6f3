"""An object store that answers 503 is asked again, and is never taken for a damaged file."""

import gzip
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs, orc

from longhist.jobs import storage
from longhist.jobs.config.sources import Source
from longhist.jobs.errors import TransientError
from longhist.jobs.ingest.logs import reader, streams
from longhist.jobs.ingest.logs.log_file import REASON, LogFile, Split
from longhist.jobs.ingest.logs.shapes import filled
from longhist.jobs.ingest.mapping.frames import frame


def written(write):
    stream = io.BytesIO()
    write(pa.table({"puid": ["1", "2"]}), stream)
    return stream.getvalue()


OBJECTS = {
    "csv": b"puid\n1\n2\n",
    "jsonl": gzip.compress(b'{"puid": 1}\n{"puid": 2}\n'),
    "parquet": written(pq.write_table),
    "orc": written(orc.write_table),
}


class Bucket(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(200, self.content)

    def do_GET(self):
        if next(self.server.refusals, False):
            body = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
            self.answer(503, body)
        else:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.answer(206, body := self.content[first : last + 1])
        self.wfile.write(body)

    @property
    def content(self):
        return OBJECTS[self.path.rpartition("/")[2]]

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(streams, "RETRY_PAUSES", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        client = fs.S3FileSystem(
            endpoint_override=f"http://127.0.0.1:{server.server_port}",
            anonymous=True,
            region="us-east-1",
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        monkeypatch.setattr(storage, "_file_system", lambda _: client)
        yield server
        server.shutdown()


def stored(format):
    uri = f"s3://logs/{format}"
    settings = Source(path=uri, compression="gzip" if format == "jsonl" else None)
    return LogFile(uri=uri, name=uri, size=len(OBJECTS[format]), modified_at=0, format=format, settings=settings)


def rows_of(file):
    return pa.concat_tables(reader.read(file, filled(file.layout.types, {}), Split()))


@pytest.mark.parametrize("format", OBJECTS)
def test_503_is_retried(bucket, format):
    bucket.refusals = iter([True, True, False] * 100)
    rows = rows_of(reader.examine(stored(format)))
    assert (rows["puid"].drop_null().to_pylist(), rows[REASON].null_count) == (["1", "2"], len(rows))


@pytest.mark.parametrize("format", OBJECTS)
def test_503_that_lasts_fails_the_job_for_a_retry_and_refuses_no_file(bucket, format):
    bucket.refusals = iter([])
    examined = reader.examine(stored(format))
    bucket.refusals = iter([True] * 100)
    for step in (lambda: reader.examine(stored(format)), lambda: rows_of(examined)):
        with pytest.raises(TransientError, match="storage did not deliver"):
            step()


def test_catalog_that_breaks_off_on_its_second_read_fails_the_job(spark, tmp_path):
    (path := tmp_path / "items.csv").write_text("item_id,text\na,b\n")
    settings = Source(path=str(path))
    file = reader.examine(
        LogFile(uri=str(path), name="items.csv", size=17, modified_at=0, format="csv", settings=settings)
    )
    path.unlink()
    with pytest.raises(Exception, match=r"items\.csv changed after it was checked"):
        frame(spark, [file], file.layout.types, strict=True).collect()
