"""The dense and sparse contrastive losses, with cached gradients (arXiv 2101.06983)."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import lora_kit
from lora_kit import LoraKitError, Model
from lora_kit.commands import Data, ModelSettings, Plan, ReadSettings, TrainSettings, configurable, data_sources, takes
from lora_kit.objectives import Mean, Objective, Step
from lora_kit_retrieval.encoder import Encoder, maxsim, with_named_backbone
from lora_kit_retrieval.keywords import RetrieverTrainOptions
from lora_kit_retrieval.settings import ContrastiveSettings, EncoderSettings
from lora_kit_retrieval.training_data import Queries, Query, held_out_split

Representation = tuple[Tensor, Tensor]  # dense [texts, K, width] and sparse [texts, tokens]


def contrastive_losses(
    queries: Representation,
    passages: Representation,
    positives: Tensor,
    excluded: Tensor,
    settings: ContrastiveSettings,
) -> dict[str, Tensor]:
    """Each query's positive [queries], and what is no negative for it [queries, passages] -> losses [queries]."""
    masks = queries[0].shape[1]
    dense = (maxsim(queries[0], passages[0]) / masks / settings.temperature).masked_fill(excluded, -torch.inf)
    sparse = (queries[1] @ passages[1].T).masked_fill(excluded, -torch.inf)
    dense_loss, sparse_loss = (F.cross_entropy(scores, positives, reduction="none") for scores in (dense, sparse))
    return {
        "loss": dense_loss + settings.sparse_weight * sparse_loss,
        "dense_loss": dense_loss,
        "sparse_loss": sparse_loss,
        "accuracy": (dense.argmax(1) == positives).float(),
    }


class Contrastive(Objective):
    """Encodes every text without gradients, differentiates the loss by those vectors, then replays each pass."""

    data_options = ReadSettings
    example_type = Query
    command = "retrieval train"

    def __init__(self, encoding: EncoderSettings, settings: ContrastiveSettings) -> None:
        self._encoding, self._settings = encoding, settings

    def check(self, model: Model) -> dict[str, Any]:
        self.prepare(model)
        return {}

    def prepare(self, model: Model) -> None:
        self._encoder = Encoder(model, **self._encoding.given())
        self._encoding = EncoderSettings(**self._encoder.settings.plain())

    def read(self, model: Model, sources: Sequence[str], settings: ReadSettings) -> Sequence[Query]:
        return Queries(sources, settings)

    def options(self) -> dict[str, Any]:
        return self._encoding.plain() | self._settings.plain()

    def describe(self, model: Model) -> str:
        return "contrastive retrieval"

    def lengths(self, example: Query) -> Sequence[int]:
        (query,) = self._encoder.inputs([example.text], is_query=True)
        (passage,) = self._encoder.inputs(example.positives[:1], is_query=False)
        passages = 1 + min(self._settings.negatives, len(example.negatives))
        return [len(query.segment), *[len(passage.segment)] * passages]

    def run(self, model: Model, step: Step) -> Mapping[str, Mean]:
        passages, positives, excluded = self._choose_passages(step)
        sides = (
            self._encoder.inputs([query.text for query in step.examples], is_query=True),
            self._encoder.inputs(passages, is_query=False),
        )
        tokens = np.unique(np.concatenate([query.content for query in sides[0]]))  # no other token adds to a score
        passes = [
            (side, group) for side in (0, 1) for group in step.passes([len(each.segment) for each in sides[side]])
        ]
        shapes = [((len(side[0].segment.rows), model.width), (len(tokens),)) for side in sides]
        cached = [
            [torch.zeros(len(side), *shape, device=model.device) for shape in own]
            for side, own in zip(sides, shapes, strict=True)
        ]

        def represent(side: int, group: list[int]) -> list[Tensor]:
            inputs = [sides[side][index] for index in group or [0]]  # an empty pass must run too
            return [part[: len(group)].to(model.device) for part in self._encoder.represent(inputs, tokens)]

        count = sum(len(each.segment) for side in sides for each in side)
        keeps_graphs = step.training and count <= step.token_budget  # a step this small needs no replay
        with torch.set_grad_enabled(keeps_graphs), step.replayable():
            first = [represent(side, group) for side, group in passes]
        for (side, group), (dense, sparse) in zip(passes, first, strict=True):
            cached[side][0][group], cached[side][1][group] = dense.detach(), sparse.detach()
        queries, texts = (
            (step.total(dense).requires_grad_(step.training), step.total(sparse).requires_grad_(step.training))
            for dense, sparse in cached
        )
        metrics = contrastive_losses(
            queries, texts, positives.to(model.device), excluded.to(model.device), self._settings
        )
        if step.training:
            gradients = torch.autograd.grad(metrics["loss"].mean(), [*queries, *texts])
            for (side, group), kept in zip(passes, first, strict=True):
                dense, sparse = kept if keeps_graphs else represent(side, group)
                step.backward(
                    (dense * gradients[2 * side][group]).sum() + (sparse * gradients[2 * side + 1][group]).sum()
                )
        means = {name: Mean().plus(values.sum(), len(values)) for name, values in metrics.items()}
        return means | {"tokens": Mean(count, 1)}

    def _choose_passages(self, step: Step) -> tuple[list[str], Tensor, Tensor]:
        """The step's passages, each once; each query's positive among them; and its other known positives."""
        places: dict[str, int] = {}
        positives = []
        for index, query in enumerate(step.examples):
            rng = step.rng(index)
            positives.append(places.setdefault(query.positives[rng.integers(len(query.positives))], len(places)))
            for negative in rng.permutation(len(query.negatives))[: self._settings.negatives]:
                places.setdefault(query.negatives[negative], len(places))
        excluded = torch.zeros(len(positives), len(places), dtype=torch.bool)
        for index, query in enumerate(step.examples):
            known = [places[text] for text in {*query.positives, *query.known_positives} if text in places]
            excluded[index, known] = True
            excluded[index, positives[index]] = False
        return list(places), torch.tensor(positives), excluded


@configurable
@takes(ModelSettings, Plan, ReadSettings, EncoderSettings, ContrastiveSettings, TrainSettings)
def train(
    model: Model | str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    eval_data: Data | None = None,
    callbacks: Sequence[lora_kit.Callback] = (),
    **options: Unpack[RetrieverTrainOptions],
) -> lora_kit.TrainResult:
    """As `lora_kit.train`, with the options of `lora-kit retrieval train`."""
    rest: dict[str, Any] = dict(options)
    if rest.get("show_answers") or rest.get("best") == "exact-match":
        raise LoraKitError("--show-answers and --best do not apply: a retriever writes no answers. Leave them out.")
    objective = Contrastive(EncoderSettings.take_from(rest), ContrastiveSettings.take_from(rest))
    if eval_data is not None and not (
        isinstance(eval_data, Sequence) and eval_data and isinstance(eval_data[0], Query)
    ):
        eval_data = [held_out_split(source) for source in data_sources(eval_data, "eval_data")]
    rest = rest if isinstance(model, Model) else with_named_backbone(model, rest)
    return lora_kit.train(model, data, output, eval_data=eval_data, objective=objective, callbacks=callbacks, **rest)
