"""The loss of the paper's section 3.3. One pass of each encoder over a user serves all their impressions."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from longhist.model.inputs.history import Ints, Timelines
from longhist.model.inputs.tokenizer import tokenize
from longhist.model.inputs.views import Views
from longhist.model.network import Embedded, Model
from longhist.model.training.batches import Batch, labels_of


class Finetuning(nn.Module):
    def __init__(self, model: Model, vector_dropout: float = 0) -> None:
        super().__init__()
        self.model, self.manifest, self.vector_dropout = model, model.manifest, vector_dropout

    def logits(self, timelines: Timelines, rows: Ints, events: Embedded, as_new: NDArray[np.bool_]) -> Tensor:
        """With each banner in the position that it really had, so that the user tower need not explain position."""
        model, manifest, offline_VD, runtime_VD = self.model, self.manifest, None, None
        if model.offline is not None:
            views = Views.of_vectors(timelines, manifest, rows, manifest.lag, exact=False)
            served, vectors_VD = model.offline.read(model.embeddings, events, views)
            kept = ~as_new[served]
            stand_in_VD = model.towers.stand_in.expand(len(rows), -1)
            offline_VD = _placed(stand_in_VD, served[kept], vectors_VD[torch.as_tensor(kept)])
        if model.runtime is not None:
            views = Views.of_requests(timelines, manifest, rows, exact=manifest.variant.architecture != "ceiling")
            served, vectors_VD = model.runtime.read(model.embeddings, events, views)
            runtime_VD = _placed(torch.zeros_like(vectors_VD), served, vectors_VD)
        banners_VW = model.towers.banner(events.banner_EI[torch.as_tensor(rows, device=events.banner_EI.device)])
        logits_V: Tensor = (model.towers.of_users(offline_VD, runtime_VD).float() * banners_VW).sum(1)
        return logits_V

    def forward(self, batch: Batch, rng: np.random.Generator) -> dict[str, Tensor]:
        manifest, fields = self.manifest, tokenize(batch.timelines.events, self.manifest)
        targets = [
            number
            for number, (name, kind) in enumerate(manifest.surfaces.items())
            if name == manifest.target_surface or (manifest.variant.finetune_all_surfaces and kind == "ads")
        ]
        if not len(rows := np.flatnonzero(batch.fresh & np.isin(fields.surface, targets))):
            return {}
        as_new = rng.random(len(rows)) < self.vector_dropout
        logits_V = self.logits(batch.timelines, rows, self.model.embeddings(fields), as_new)
        clicked_V = torch.as_tensor(labels_of(batch.timelines)[rows], device=logits_V.device)
        return {"click": F.binary_cross_entropy_with_logits(logits_V, clicked_V)}


def _placed(others_VD: Tensor, served: Ints, vectors_VD: Tensor) -> Tensor:
    return others_VD.index_copy(0, torch.as_tensor(served, device=others_VD.device), vectors_VD.to(others_VD.dtype))
