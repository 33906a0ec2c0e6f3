"""The timelines as training data: where they end, how much there is, and whether they can teach anything."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow.compute as pc

from longhist.jobs.errors import JobError, UsageError
from longhist.jobs.warehouse import slots
from longhist.jobs.warehouse.parquet import CHUNK_ROWS
from longhist.jobs.warehouse.timelines import PinnedTimelines
from longhist.model.inputs.history import NEVER, Ints, Timelines, from_micros, to_micros
from longhist.model.manifest import Manifest
from longhist.model.training.batches import MAX_PIECES, Corpus

SURVEYED_ROWS = 1_000_000
HELD_OUT_SHARE = 0.2
HELD_OUT_AT_MOST = timedelta(days=14)
CHECKED_USERS = 32
CHECKED_TOKENS = 512


@dataclass(frozen=True)
class Extent:
    first: datetime
    until: datetime
    tokens: int
    impressions: int
    text_width: int


def survey(pinned: PinnedTimelines, manifest: Manifest, until: datetime | None) -> Extent:
    """Large timelines are judged by a sample of their users."""
    labelled = datetime.now(UTC) - manifest.lag
    if until and until > labelled:
        raise UsageError(f"--until is inside the lag, where clicks still come in. The latest is {labelled:%FT%TZ}.")
    share = min(1.0, SURVEYED_ROWS / max(pinned.rows, 1))
    columns, widths = [np.zeros((4, 0), np.int64)], Counter[int]()
    for chunk in pinned.scan([(0, round(share * slots.SLOTS))]):
        chunk = chunk.newest(manifest.surfaces, MAX_PIECES * manifest.max_tokens // 2)
        on_target = np.asarray(pc.equal(chunk.events["surface"], manifest.target_surface))
        columns.append(np.stack([chunk.times, chunk.tokens(manifest.surfaces), on_target, chunk.click_times != NEVER]))
        widths.update(pc.list_value_length(chunk.events["text_embedding"]).drop_null().to_pylist())
    times, tokens, on_target, clicked = np.concatenate(columns, axis=1)

    shown = np.sort(times[(on_target > 0) & (times < to_micros(labelled))])
    if until is None and len(shown):
        until = max(
            from_micros(shown[int(len(shown) * (1 - HELD_OUT_SHARE))]), from_micros(shown[-1]) - HELD_OUT_AT_MOST
        )
    used = times < to_micros(until or labelled)
    labels = clicked[used & (on_target > 0)]
    if until is None or not len(labels):
        raise JobError(
            f"There are no impressions on {manifest.target_surface} before {until or labelled:%FT%TZ} to train on. "
            "Run `longhist ingest` and `longhist merge` first."
        )
    if labels.min() == labels.max():
        advice = (
            "Training needs unclicked impressions too: log what was shown, not only what was clicked."
            if labels[0]
            else "Map `clicked`, or add the click log as a source with `impression_id`."
        )
        raise JobError(f"{'Every' if labels[0] else 'No'} impression on {manifest.target_surface} is clicked. {advice}")
    text_width = max(widths, key=widths.__getitem__, default=0)
    size, impressions = round(tokens[used].sum() / share), round(len(labels) / share)
    return Extent(from_micros(times[used].min()), until, size, impressions, text_width)


def share_of(pinned: PinnedTimelines, rank: int, processes: int) -> Corpus:
    """In pieces of about a chunk, so that memory stays bounded. A range of slots is a random set of users."""
    pieces = slots.split(processes * (1 + pinned.rows // (processes * CHUNK_ROWS)))[rank::processes]

    def corpus(rng: np.random.Generator) -> Iterator[Timelines]:
        for piece in rng.permutation(len(pieces)):
            yield from pinned.scan(pieces[piece])

    return corpus


def sample_for_checks(pinned: PinnedTimelines, manifest: Manifest) -> tuple[Timelines, Ints]:
    """Some real histories, and their impressions. They are cut short: rounding acts on each token alone."""
    chunk = next(pinned.scan()).newest(manifest.surfaces, CHECKED_TOKENS)
    sample = chunk.take(np.flatnonzero(chunk.lengths)[:CHECKED_USERS])
    return sample, np.flatnonzero(pc.equal(sample.events["surface"], manifest.target_surface))
