"""`init --from FILE`: a first config, guessed from the names of a log's columns, for the user to check."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc

from longhist.jobs import storage
from longhist.jobs.config import Config
from longhist.jobs.config.sources import LOG_COLUMNS, Source
from longhist.jobs.errors import UsageError
from longhist.jobs.ingest.logs import reader
from longhist.jobs.ingest.logs.discovery import find_files
from longhist.jobs.ingest.logs.log_file import NOTES, REASON, ROWS, LogFile, Split
from longhist.jobs.ingest.logs.shapes import filled
from longhist.model.inputs.requests import FLAGS

SAMPLED_ROWS = 1_000
MAX_SURFACES = 12

# For each event column, what logs call it, likeliest first: in lower case, and with letters and digits alone.
USUAL_NAMES = {
    "timestamp": r"timestamp event(timestamp|time|ts) ts time(ms|us|stamp.*)? (created|shown)at .*time(stamp)? .*date",
    "puid": r"puid userid user (account|customer|member|household)id uid",
    "uniq_id": r"uniqid deviceid (anonymous|userpseudo|visitor|cookie|client|advertising)id idfa|gaid sessionid",
    "clicked": r"clicked (is|has|was)click(ed)? click label",
    "event_id": r"insertid|messageid|uuid impressionid",
    "request_id": r"requestid (auction|search|query|pageview|basket)id",
    "item_id": r"itemid (ad|banner|creative)id (product|video|movie|content|article|listing)id sku|item|ad",
    "text": r"text title (ad|item|product)(title|text|name) headline description",
    "query": r"query (search)?(query|term|terms|text)|keywords?",
    "position": r"position pos|rank|slot",
    "page": r"page page(name|type|path)|screen(name)?|tab|placement",
    "device": r"device device(type|category)|platform",
    "surface": r"surface",
    "item_features": r"itemfeatures tags|categories|genres",
}
A_TIME = r"\d{4}-\d\d-\d\d.*|\d{10}(\d{3}){0,3}(\.\d+)?"


def draft_config(log: str, folder: Path) -> str:
    """The text of a longhist.toml in `folder` that reads `log`, and the files beside it that are named like it."""
    uri = storage.absolute(log)
    config = Config(surfaces={"feed": "ads"}, warehouse=str(folder / "warehouse"))
    files = [file for file in find_files(Source(path=uri), config).files if file.size]
    if not files:
        raise UsageError(f"{log} is not there, or is empty.")
    file = _examined(files[-1])
    columns = _sample(file)
    guesses = _guess(columns)

    kind = "ads" if "clicked" in guesses else "organic"
    surfaces = ["feed"]
    if "surface" in guesses and 0 < len(found := columns[guesses["surface"]].drop_null().unique()) <= MAX_SURFACES:
        surfaces = sorted(map(str, found.to_pylist()))
    else:
        guesses.pop("surface", None)
    path = _like(uri) if files[-1].uri == uri else uri
    lines = [
        f"# Drafted from the columns of {_quoted(PurePosixPath(file.uri).name)}.",
        "# Check each line, then run `longhist ingest --dry-run`.",
        "",
        '# "ads": impressions, clicked or not. "organic": searches, visits and the like. A model needs an ads surface.',
        "[surfaces]",
        *(f'{name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _quoted(name)} = "{kind}"' for name in surfaces),
        "",
        "[model]",
        '# size = "paper"  # 200M parameters, for GPUs; "small" and "tiny" train on a laptop',
        "",
        "[sources.log]",
        f"path = {_quoted(path if '://' in path else path.removeprefix(f'{folder.absolute()}/'))}",
        *([] if file.settings.header else ["header = false"]),
        '# timezone = "UTC"  # of times that name none',
        "",
        "[sources.log.columns]  # Spark SQL",
    ]
    return "\n".join([*lines, *_column_lines(columns, guesses), ""])


def _column_lines(columns: Mapping[str, pa.ChunkedArray], guesses: Mapping[str, str]) -> Iterator[str]:
    """They quote no value: a config is no place for users' data."""
    if "surface" not in guesses:
        yield "surface = \"'feed'\""
    yield from (f"{name} = {_quoted(_sql(name, path, columns[path]))}" for name, path in guesses.items())
    if "timestamp" not in guesses:
        yield '# timestamp = ""  # needed'
    if not guesses.keys() & {"puid", "uniq_id"}:
        yield '# puid = ""  # needed: the account. Or map uniq_id, the device'
    if "clicked" not in guesses:
        yield '# clicked = ""  # with it, make the surface "ads"'
    others = [path for path in columns if path not in guesses.values()]
    by_name = [path for path in others if path in LOG_COLUMNS and path not in {"surface", *guesses}]
    yield from (f'# {name} is read by its name. If it is something else, set {name} = "null"' for name in by_name)
    if unused := [_quoted(path)[1:-1] for path in others if path not in by_name]:
        yield ""
        yield from textwrap.wrap(f"Not used: {', '.join(unused)}", 120, initial_indent="# ", subsequent_indent="# ")


def _examined(file: LogFile, header: bool = True) -> LogFile:
    """With a mapping that reads every column."""
    file = replace(file, sample=SAMPLED_ROWS, content="not hashed", settings=Source(path=file.uri, header=header))
    first = reader.examine(file)
    if header and file.format in ("csv", "tsv") and any(re.fullmatch(A_TIME, name) for name in first.layout.header):
        return _examined(file, header=False)
    everything = ", ".join(f"`{name.strip()}`" for name in first.layout.header if name.strip() and "`" not in name)
    settings = Source(path=file.uri, header=header, columns={"context_features": everything or "null"})
    examined = first if first.cause else reader.examine(replace(file, settings=settings))
    if examined.cause:
        raise UsageError(f"{file.name}: {examined.cause}")
    return examined


def _sample(file: LogFile) -> dict[str, pa.ChunkedArray]:
    """The values of each column and nested field, by its path in SQL."""
    rows = pa.concat_tables(reader.read(file, filled(file.layout.types, {}), Split()))
    rows = rows.filter(pc.field(REASON).is_null() & pc.field(ROWS).is_null()).drop_columns(NOTES.names)
    if not len(rows):
        raise UsageError(f"{file.name} has no rows that can be read.")
    order = {name.strip().lower(): at for at, name in enumerate(file.layout.header)}
    names = sorted(rows.column_names, key=lambda name: order.get(name, len(order)))
    return dict(leaf for name in names for leaf in _leaves(_name(name), rows[name]))


def _leaves(path: str, values: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    if not pa.types.is_struct(values.type):
        yield path, values
        return
    for field, inner in zip(values.type, values.flatten(), strict=True):
        yield from _leaves(f"{path}.{_name(field.name)}", inner)


def _guess(columns: Mapping[str, pa.ChunkedArray]) -> dict[str, str]:
    guesses: dict[str, str] = {}
    for name, patterns in USUAL_NAMES.items():
        free = [path for path in columns if path not in guesses.values() and _fits(name, columns[path])]
        free.sort(key=lambda path: path.count("."))
        matches = (path for pattern in patterns.split() for path in free if _is_called(path, pattern))
        if name == "timestamp":
            times = [path for path in free if re.fullmatch(A_TIME, str(columns[path].drop_null()[0]))]
            matches = (path for path in [*matches, *times])
        if path := next(matches, None):
            guesses[name] = path
    return guesses


def _is_called(path: str, pattern: str) -> bool:
    """By its own name, or with its parent's, as in `user.id`."""
    parts = [re.sub(r"[^a-z0-9]", "", part) for part in path.lower().split(".")]
    return any(re.fullmatch(pattern, "".join(parts[-count:])) for count in (1, 2))


def _fits(name: str, values: pa.ChunkedArray) -> bool:
    present = values.drop_null()
    if not len(present) or (pa.types.is_nested(values.type) and name != "item_features"):
        return False
    texts = {str(value).strip().lower() for value in present.to_pylist()}
    if name == "clicked":
        return texts <= FLAGS.keys()
    return all(re.fullmatch(r"\d+(\.0)?", text) for text in texts) if name == "position" else True


def _sql(name: str, path: str, values: pa.ChunkedArray) -> str:
    if name == "position" and any(float(value) == 0 for value in values.drop_null().to_pylist()):
        return f"int({path}) + 1"
    is_joined = (
        name == "item_features" and pa.types.is_string(values.type) and pc.any(pc.match_substring(values, "|")).as_py()
    )
    return f"split({path}, '[|]')" if is_joined else path


def _like(uri: str) -> str:
    """logs/dt=2027-01-31/ads-0001.csv.gz gives logs/dt=*/ads-*.csv.gz."""
    folder, _, name = uri.rpartition("/")
    folder = re.sub(
        r"=\d[^/]*", "=*", re.sub(r"/20\d\d(/\d\d){1,3}$", lambda match: "/*" * match[0].count("/"), folder)
    )
    return folder + "/" + re.sub(r"^([^.\d]*)\d[^.]*", r"\1*", name)


def _name(column: str) -> str:
    return column if re.fullmatch(r"[A-Za-z_]\w*", column) else f"`{column}`"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
