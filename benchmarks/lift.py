"""What a model adds to a CatBoost ranker, beside what an engineer would build by hand: the paper's equation 6.

    python benchmarks/lift.py FOLDER --seeds 0 1                    # train and measure, once for each seed
    python benchmarks/lift.py FOLDER --model V [--runtime-only V]   # measure versions that are trained already
    python benchmarks/lift.py FOLDER                                # only the baselines, and where training must end

FOLDER holds logs and a longhist.toml that reads them; public_logs/ has the configs of three public logs. Impressions
are split by time: the model trains on the first 60%, CatBoost is fitted on the next 20%, and lifts are measured on the
last 20%. Every ranker has the request's context and the item's counters.

It prints a line of JSON for the baselines, one for each model, and the models' mean. A figure is [lift, low, high],
with a 95% interval from resampling users, which leaves out the luck of training.

    recent_counters    the user's counters over what the runtime encoder sees
    all_counters       those, and the same counters over all that is older than the lag
    old_counters_add   the difference between the two
    svd_adds           what a cached SVD vector of 64 numbers adds to recent_counters
    model              the prediction in place of all_counters
    model_on_top       what the prediction adds to all_counters
    vector_adds        model, against a model trained with architecture = "runtime_only"
"""

import argparse
import json
import logging
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from catboost import CatBoostClassifier

from longhist.jobs.config import Config, load_config
from longhist.jobs.config.evaluate import EvaluateConfig
from longhist.jobs.cpus import cpu_count
from longhist.jobs.evaluation.baseline import without_long_term, without_user_counters
from longhist.jobs.evaluation.metrics import lift_from_losses, log_losses
from longhist.jobs.evaluation.sample import Floats, Sample, draw_sample
from longhist.jobs.evaluation.svd import is_engagement, item_vectors, log_counts
from longhist.jobs.ingest.ingest import ingest
from longhist.jobs.ingest.merge import merge
from longhist.jobs.ingest.spark import Spark
from longhist.jobs.training.settings import blueprint
from longhist.jobs.training.train import train
from longhist.jobs.warehouse import Warehouse
from longhist.model.inference.prediction import Predictor
from longhist.model.inputs.history import Ints, Timelines, from_micros, to_micros
from longhist.model.manifest import Manifest

CATBOOST = {"iterations": 300, "learning_rate": 0.05, "depth": 4, "verbose": False, "allow_writing_files": False}
CATBOOST_SEEDS = (0, 1, 2)

Figures = dict[str, list[float]]


def load(config: Config, warehouse: Warehouse) -> Timelines:
    """Everyone, in memory."""
    if not warehouse.timelines.pin().rows:
        with Spark(config) as spark:
            if failures := ingest(spark, config, warehouse).failures:
                raise SystemExit("\n".join(failures))
            merge(spark, config, warehouse)
    return Timelines.from_events(pa.concat_tables(chunk.events for chunk in warehouse.timelines.pin().scan()))


def split_times(everyone: Timelines, manifest: Manifest) -> list[datetime]:
    times = np.sort(everyone.times[np.asarray(pc.equal(everyone.events["surface"], manifest.target_surface))])
    return [from_micros(times[len(times) * tenths // 10]).replace(microsecond=0) for tenths in (6, 8)]


def svd_features(everyone: Timelines, manifest: Manifest, rows: Ints, until: datetime) -> pd.DataFrame:
    """The candidate's dot product with the user's vector, as old as the lag; and with that vector normalised."""
    item = pd.factorize(everyone.events["item_id"].to_numpy(), use_na_sentinel=False)[0]
    engaged = is_engagement(everyone, manifest)
    known = engaged & (everyone.times < to_micros(until))
    items = item_vectors(log_counts(everyone.owner[known], item[known], (len(everyone), item.max() + 1)))
    vectors, cutoffs = [], everyone.times - manifest.lag // timedelta(microseconds=1)
    for asked in np.split(rows, np.flatnonzero(np.diff(everyone.owner[rows])) + 1):
        user = everyone.owner[asked[0]]
        own = slice(everyone.offsets[user], everyone.offsets[user + 1])
        sums = np.cumsum(np.r_[0 * items[:1], items[item[own]] * engaged[own, None]], axis=0)
        vectors.append(sums[np.searchsorted(everyone.times[own], cutoffs[asked])])
    users = np.concatenate(vectors)
    scores = (users * items[item[rows]]).sum(1)
    return pd.DataFrame({"svd": scores, "svd, scaled": scores / (np.linalg.norm(users, axis=1) + 1e-9)})


def losses(sample: Sample, *parts: pd.DataFrame | Floats) -> Floats:
    """Each tested impression's log loss, as the mean of a few rankers on these features."""
    features, clicked, tested = np.column_stack(parts), sample.impressions["clicked"].to_numpy(), sample.tested
    rankers = (CatBoostClassifier(**CATBOOST, random_seed=seed, thread_count=cpu_count()) for seed in CATBOOST_SEEDS)
    fitted = (ranker.fit(features[~tested], clicked[~tested].astype(int)) for ranker in rankers)
    return np.asarray(
        np.mean([log_losses(clicked[tested], r.predict_proba(features[tested])[:, 1]) for r in fitted], 0)
    )


def figures(sample: Sample, **pairs: tuple[Floats, Floats]) -> Figures:
    lifts = {name: lift_from_losses(sample.test, before - after) for name, (before, after) in pairs.items()}
    return {name: [round(value, 2) for value in (lift.percent, lift.low, lift.high)] for name, lift in lifts.items()}


def trained(config: Config, warehouse: Warehouse, until: datetime, **settings: object) -> str:
    report = train(
        config.model_copy(update={"model": config.model.model_copy(update=settings)}), warehouse, until=until
    )
    assert report
    return report.model_version


def predictions(sample: Sample, warehouse: Warehouse, version: str, until: datetime) -> Floats:
    if (seen := warehouse.models.manifest(version).trained_until) is None or seen > until:
        raise SystemExit(f"{version} must be trained with --until {until.isoformat()}, or an earlier time.")
    return sample.predictions(Predictor.load(warehouse.models.folder(version)).predict, version)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[])
    parser.add_argument("--model", metavar="VERSION")
    parser.add_argument("--runtime-only", metavar="VERSION")
    args = parser.parse_args()
    if args.runtime_only and not args.model:
        parser.error("--runtime-only needs --model")
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("longhist").setLevel(logging.INFO)

    config = load_config(args.folder / "longhist.toml")
    warehouse, manifest = Warehouse(config), replace(blueprint(config), surfaces=dict(config.surfaces))
    everyone = load(config, warehouse)
    until, test_from = split_times(everyone, manifest)
    settings = EvaluateConfig(max_impressions=10 * len(everyone.events))
    sample = draw_sample(lambda: iter([everyone]), manifest, until, datetime.now(UTC), settings)
    sample = replace(sample, tested=sample.impressions["cutoff"].to_numpy() >= to_micros(test_from))

    counters = sample.features
    base, recent = counters[without_user_counters(counters)], counters[without_long_term(counters)]
    svd = svd_features(everyone, manifest, sample.impressions["row"].to_numpy(), until)
    base_loss, recent_loss, counters_loss = (losses(sample, part) for part in (base, recent, counters))
    baselines = figures(
        sample,
        recent_counters=(base_loss, recent_loss),
        all_counters=(base_loss, counters_loss),
        old_counters_add=(recent_loss, counters_loss),
        svd_adds=(recent_loss, losses(sample, recent, svd)),
    )
    print(json.dumps({"until": until.isoformat()} | baselines), flush=True)

    def measure(version: str, runtime_only: str | None) -> Figures:
        prediction = predictions(sample, warehouse, version, until)
        model_loss = losses(sample, base, prediction)
        pairs = {
            "model": (base_loss, model_loss),
            "model_on_top": (counters_loss, losses(sample, counters, prediction)),
        }
        if runtime_only:
            pairs["vector_adds"] = losses(sample, base, predictions(sample, warehouse, runtime_only, until)), model_loss
        found = figures(sample, **pairs)
        print(json.dumps({"model_version": version} | found), flush=True)
        return found

    results = [measure(args.model, args.runtime_only)] if args.model else []
    for seed in args.seeds:
        version = trained(config, warehouse, until, seed=seed)
        results.append(measure(version, trained(config, warehouse, until, seed=seed, architecture="runtime_only")))
    if len(results) > 1:
        means = {name: np.mean([each[name][0] for each in results if name in each]) for name in results[-1]}
        print(json.dumps({"mean": {name: round(float(mean), 2) for name, mean in means.items()}}))


if __name__ == "__main__":
    main()
