"""Counting the population: each key's counts, and a factorisation of who engaged with which item."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from longhist.model.counters.population import FOLDS, SHOWN, USERS, Population, folds_of
from longhist.model.inputs.history import NEVER, Ints, Timelines
from longhist.model.inputs.keys import TEXT, WORD, identities, kind_of
from longhist.model.inputs.tokenizer import Floats, tokenize
from longhist.model.manifest import Manifest

MAX_KEYS = 2**19
MIN_USERS = 3
"""Text that fewer users typed, and that no ad had, may be personal. Its hash could be guessed, so it is left out."""
COLUMNS = ("shown", "clicks", "organic", "users")
MERGED_ROWS = 4_000_000


def count_population(histories: Iterable[Timelines], manifest: Manifest) -> Population:
    """`histories` come in chunks of whole users, and hold only what the model may learn from."""
    counts, engagements, folds, items = list[pa.Table](), list[pa.Table](), list[Ints](), list[Ints]()
    shown = clicks = users = 0
    for chunk in histories:
        keys = tokenize(chunk.events, manifest).keys
        if keys is None:
            break
        is_ad, clicked = chunk.tokens(manifest.surfaces) == 2, chunk.click_times != NEVER
        marks = {"shown": is_ad, "clicks": clicked, "organic": ~is_ad}
        event = np.repeat(np.arange(len(is_ad)), np.diff(keys.offsets))
        by_user = pa.table({"user": chunk.owner[event], "key": keys.values} | {n: m[event] for n, m in marks.items()})
        by_user = _summed(by_user, "user", "key")
        folds.append(folds_of(chunk.users))
        by_user = by_user.append_column("fold", pa.array(folds[-1][np.asarray(by_user["user"])]))
        by_user = by_user.append_column("users", pc.greater(pc.add(by_user["clicks"], by_user["organic"]), 0))
        counts.append(_summed(by_user.drop_columns("user"), "fold", "key"))
        if sum(map(len, counts[1:])) > MERGED_ROWS:
            counts = [_summed(pa.concat_tables(counts), "fold", "key")]
        engaged = by_user.filter(by_user["users"])
        times = pc.add(engaged["clicks"], engaged["organic"])
        engagements.append(pa.table({"user": pc.add(engaged["user"], users), "key": engaged["key"], "times": times}))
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
    by_fold = np.zeros((1 + FOLDS, len(keys_only.keys), len(COLUMNS)), np.float32)
    np.add.at(by_fold, (np.asarray(total["fold"]), keys_only.rows(np.asarray(total["key"]))), values)
    is_item = np.isin(keys_only.keys, np.concatenate(items))
    factors = _factors(pa.concat_tables(engagements), keys_only, is_item, np.concatenate(folds), manifest.size.factors)
    return Population(keys_only.keys, _leaving_out_each_fold(by_fold), factors, (clicks + 1) / (shown + 2))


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


def _summed(rows: pa.Table, *by: str) -> pa.Table:
    names = [name for name in rows.column_names if name not in by]
    sums = rows.group_by(list(by), use_threads=False).aggregate([(name, "sum") for name in names])
    return sums.rename_columns({f"{name}_sum": name for name in names})
