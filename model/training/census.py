"""Counting the population: each key's counts, and a factorisation of who engaged with which item."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from longhist.model.counters.population import FOLDS, PERIODS, SHOWN, USERS, Population, folds_of, periods_of
from longhist.model.inputs.history import NEVER, Ints, Timelines
from longhist.model.inputs.keys import TEXT, WORD, identities, kind_of
from longhist.model.inputs.tokenizer import Floats, tokenize
from longhist.model.manifest import Manifest

MAX_KEYS = 2**19
MIN_USERS = 3
"""Text that fewer users typed, and that no ad had, may be personal. Its hash could be guessed, so it is left out."""
COLUMNS = ("shown", "clicks", "organic", "users")
PLACE = ("period", "fold", "key")
MAX_PERIOD_SHARE = 0.5
MERGED_ROWS = 4_000_000


def count_population(histories: Iterable[Timelines], manifest: Manifest) -> Population:
    """`histories` come in chunks of whole users, and hold only what the model may learn from."""
    counts, engagements, folds, items = list[pa.Table](), list[pa.Table](), list[Ints](), list[Ints]()
    shown = clicks = users = 0
    period_ends = np.zeros(0, np.int64)
    for chunk in histories:
        keys = tokenize(chunk.events, manifest).keys
        if keys is None:
            break
        is_ad, clicked = chunk.tokens(manifest.surfaces) == 2, chunk.click_times != NEVER
        if not len(period_ends) and len(times := chunk.times[is_ad | ~is_ad.any()]):  # a chunk is a sample of the users
            period_ends = np.quantile(times, np.arange(1, PERIODS) / PERIODS, method="higher")
        folds.append(folds_of(chunk.users))
        of_events = {
            "user": users + chunk.owner,
            "fold": folds[-1][chunk.owner],
            "period": periods_of(chunk.times, period_ends),
        }
        of_events |= {"shown": is_ad, "clicks": clicked, "organic": ~is_ad}
        rows = pa.table(of_events).take(np.arange(len(is_ad)).repeat(np.diff(keys.offsets)))
        of_chunk, engaged = _counted(rows.append_column("key", pa.array(keys.values)))
        counts.append(of_chunk)
        if sum(map(len, counts[1:])) > MERGED_ROWS:
            counts = [_summed(pa.concat_tables(counts), *PLACE)]
        engagements.append(engaged)
        items.append(np.unique(identities(keys)))
        shown, clicks, users = shown + int(is_ad.sum()), clicks + int(clicked.sum()), users + len(chunk)
    if not counts:
        return Population.empty(manifest.size.factors)

    total = pa.concat_tables(counts)
    distinct, row = np.unique(np.asarray(total["key"]), return_inverse=True)
    values = np.stack([np.asarray(total[name], np.float32) for name in COLUMNS], 1)
    shown_as, engaged_users = (np.bincount(row, values[:, column]) for column in (SHOWN, USERS))
    is_private = np.isin(kind_of(distinct), (TEXT, WORD)) & (shown_as == 0) & (engaged_users < MIN_USERS)
    commonest = np.argsort(-np.bincount(row, values[:, :USERS].sum(1)), kind="stable")
    commonest = commonest[~is_private[commonest]][:MAX_KEYS]
    keys_only = Population.empty(0)
    keys_only = Population(np.r_[np.sort(distinct[commonest]), keys_only.keys], keys_only.counts, keys_only.factors, 0)
    by_part = np.zeros((1 + PERIODS, 1 + FOLDS, len(keys_only.keys), len(COLUMNS)), np.float32)
    period, fold, key = (np.asarray(total[name]) for name in PLACE)
    np.add.at(by_part, (period, fold, keys_only.rows(key)), values)
    is_item = np.isin(keys_only.keys, np.concatenate(items))
    factors = _factors(pa.concat_tables(engagements), keys_only, is_item, np.concatenate(folds), manifest.size.factors)
    shown_last, is_old = by_part[-1, :, :, SHOWN].sum(0) * is_item, by_part[:-1].any((0, 1, 3))
    turnover, rate = float(shown_last[~is_old].sum() / max(shown_last.sum(), 1)), (clicks + 1) / (shown + 2)
    return Population(keys_only.keys, _leaving_out_each_part(by_part), factors, rate, period_ends, turnover)


def _counted(rows: pa.Table) -> tuple[pa.Table, pa.Table]:
    """From a row for each key of each event: the counts by place, and how often each user engaged with each key."""
    engaged = rows.filter(pc.or_(rows["clicks"], rows["organic"])).group_by(["user", "fold", "key"], use_threads=False)
    pairs = engaged.aggregate([([], "count_all"), ("period", "min")])
    pairs = pairs.rename_columns({"count_all": "times", "period_min": "period"})
    # A user counts in the period of their first engagement.
    users = pairs.select(PLACE).append_column("users", pa.repeat(True, len(pairs)))
    parts = pa.concat_tables([rows.drop_columns("user"), users], promote_options="default")
    return _summed(parts, *PLACE), pairs.select(["user", "key", "times"])


def _factors(pairs: pa.Table, population: Population, is_item: NDArray[np.bool_], folds: Ints, rank: int) -> Floats:
    """An SVD of the log of users' engagements with items. Any key's factors are then the sum of its users'."""
    by_fold = np.zeros((1 + FOLDS, len(population.keys), rank), np.float32)
    user, row = np.asarray(pairs["user"]), population.rows(np.asarray(pairs["key"]))
    weight = np.log1p(np.asarray(pairs["times"], np.float32))
    if not (rank and is_item[row].any()):
        return by_fold

    def matrix(some: NDArray[np.bool_]) -> torch.Tensor:
        places, shape = torch.tensor(np.stack([row[some], user[some]])), (len(population.keys), len(folds))
        return torch.sparse_coo_tensor(places, torch.tensor(weight[some]), shape, check_invariants=True).coalesce()

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        _, sizes, users = torch.svd_lowrank(matrix(is_item[row]), min(2 * rank + 1, len(is_item), len(folds)), 4)
    # The first component is only popularity.
    kept = 1 + np.flatnonzero((sizes > 1e-4 * sizes[0])[1 : 1 + rank].numpy())
    for fold in range(1, 1 + FOLDS):
        by_fold[fold, :, : len(kept)] = (matrix(folds[user] == fold) @ (users[:, kept] / sizes[kept])).numpy()
    factors = _leaving_out_each_fold(by_fold)
    # Common keys would outweigh all others. Lengths go towards 1, and those of rare keys stay short.
    lengths = np.linalg.norm(factors, axis=2, keepdims=True)
    factors /= lengths + np.median(lengths[0, np.unique(row[is_item[row]])]) + 1e-9
    return factors


def _leaving_out_each_fold(by_fold: Floats) -> Floats:
    """In place, from each fold's own sums: everyone's, and then the other folds', scaled up to stand for everyone's."""
    by_fold[:, -1] = 0
    by_fold[0] = by_fold[1:].sum(0)
    for own in by_fold[1:]:
        own[:] = (by_fold[0] - own) * (FOLDS / (FOLDS - 1))
    return by_fold


def _leaving_out_each_part(by_part: Floats) -> Floats:
    """The same by period too. One with most of the impressions, as in a log of a few instants, is not left out."""
    for by_fold in by_part[1:]:
        _leaving_out_each_fold(by_fold)
    by_part[0] = by_part[1:].sum(0)
    everything = by_part[0, 0].sum(0, dtype=np.float64).clip(1)
    for own in by_part[1:]:
        share = own[0].sum(0, dtype=np.float64) / everything
        left_out = share[SHOWN] <= MAX_PERIOD_SHARE
        own[:] = (by_part[0] - own * left_out).clip(0) / (1 - left_out * share.clip(max=MAX_PERIOD_SHARE))
    return by_part.reshape(-1, *by_part.shape[2:])


def _summed(rows: pa.Table, *by: str) -> pa.Table:
    names = [name for name in rows.column_names if name not in by]
    sums = rows.group_by(list(by), use_threads=False).aggregate(
        [(name, "sum", pc.ScalarAggregateOptions(min_count=0)) for name in names]
    )
    return sums.rename_columns({f"{name}_sum": name for name in names})
