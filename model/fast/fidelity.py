"""Whether a fast path gives what the plain model gives."""

import copy
import logging

import numpy as np
import torch

from longhist.model.fast.agreement import agrees
from longhist.model.fast.apply import tune
from longhist.model.fast.precision import MIN_WIDTH
from longhist.model.inference.prediction import Predictor
from longhist.model.inference.runner import Runner
from longhist.model.inputs.history import NEVER, Ints, Timelines
from longhist.model.inputs.tokenizer import Floats
from longhist.model.inputs.views import Views
from longhist.model.manifest import Precision
from longhist.model.network import Model

log = logging.getLogger(__name__)

MAX_LIFT_LOST = 0.1


def sound_precisions(model: Model, timelines: Timelines, rows: Ints) -> tuple[Precision, ...]:
    """Those that keep the vectors of these users, and the lift on their impressions at `rows`.

    Rounding is emulated, so the answer holds for hardware that this machine lacks.
    """
    if model.manifest.size.width < MIN_WIDTH:
        return ("fp32",)
    with torch.device("meta"):
        plain = Model(model.manifest)  # without the kernels that training swapped in
    plain.load_state_dict(model.state_dict(), assign=True)
    plain.population = model.population
    plain_vectors, plain_loss = _results(plain, timelines, rows)
    sound: list[Precision] = []
    for precision in ("int8", "fp8", "bf16"):
        rounded = copy.deepcopy(plain, {id(plain.population): plain.population})
        for encoder in filter(None, (rounded.offline, rounded.runtime)):
            tune(encoder, precision, emulate=True)
        vectors, loss = _results(rounded, timelines, rows)
        holds = agrees(vectors, plain_vectors) and loss - plain_loss < MAX_LIFT_LOST
        log.info(
            "%s %s the plain model, at %+.3f points of lift",
            precision,
            "keeps to" if holds else "strays from",
            plain_loss - loss,
        )
        sound += [precision] if holds else []
    return (*sound, "fp32")


def _results(model: Model, timelines: Timelines, rows: Ints) -> tuple[Floats, float]:
    """The encoder's outputs for the users, and the log loss in points of lift: as a percentage of the clicks."""
    encoder, loss = model.offline or model.runtime, 0.0
    assert encoder is not None
    # With no precisions it runs as it is: any rounding has been applied.
    passes = Runner(model, encoder, ()).batches(timelines, Views.of_all(timelines, model.manifest))
    outputs = torch.cat([history.outputs_VO for _, history in passes]).cpu().numpy()
    if model.manifest.predicts_clicks:
        clicked = timelines.click_times[rows] != NEVER
        chance = Predictor(model, ()).predict(timelines, rows).astype(np.float64).clip(1e-7, 1 - 1e-7)
        loss = float(100 * -np.log(np.where(clicked, chance, 1 - chance)).sum() / max(clicked.sum(), 1))
    return outputs, loss
