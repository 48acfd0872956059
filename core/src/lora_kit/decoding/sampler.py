"""Chooses tokens from logits, and says how sure each choice is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_kit.model.network import Network
from lora_kit.settings import DecodeSettings


class Choice(NamedTuple):
    tokens: Tensor  # [rows]
    probability: Tensor  # [rows]: of those tokens, before temperature and cuts
    confidence: Tensor  # [rows]


class TokenSampler:
    def __init__(self, model: Network, settings: DecodeSettings, places: Sequence[int]) -> None:
        self._settings = settings
        self._rngs = [np.random.default_rng([settings.seed, place]) for place in places]
        self._bias = torch.full((model.vocabulary_size,), -torch.inf)  # heads have rows that no token has
        self._bias[[token for token in model.chat.vocabulary.ids.values() if token < model.vocabulary_size]] = 0
        self._bias[list(model.chat.stop_ids)] = -settings.end_penalty
        if model.mask_id is not None:
            self._bias[model.mask_id] = -torch.inf

    def __call__(self, logits: Tensor, owners: Sequence[int]) -> Choice:
        """logits [rows, vocabulary], and for each row the index of its prompt."""
        self._bias = self._bias.to(logits.device)
        logits = logits + self._bias
        probabilities = logits.softmax(-1)
        if self._settings.temperature:
            tokens = self._sample(logits, owners)
            probability = probabilities.gather(1, tokens[:, None])[:, 0]
        else:
            probability, tokens = probabilities.max(-1)
        if self._settings.confidence == "margin":
            best = probabilities.topk(2).values
            return Choice(tokens, probability, best[:, 0] - best[:, 1])
        if self._settings.confidence == "entropy":
            return Choice(tokens, probability, -torch.special.entr(probabilities).sum(-1))
        return Choice(tokens, probability, probability)

    def _sample(self, logits: Tensor, owners: Sequence[int]) -> Tensor:
        settings = self._settings
        ranked, tokens = logits.topk(min(settings.top_k or logits.shape[1], logits.shape[1]))  # [rows, k], best first
        probabilities = ((ranked - ranked[:, :1]) / max(settings.temperature, 1e-30)).softmax(-1)
        if settings.top_p:
            probabilities *= probabilities.cumsum(-1) - probabilities < settings.top_p
        cumulative = probabilities.cumsum(-1)
        uniform = torch.tensor([self._rngs[owner].random() for owner in owners], device=logits.device)
        picked = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])
        last_possible = (probabilities > 0).sum(-1, keepdim=True) - 1
        return tokens.gather(1, picked.minimum(last_possible))[:, 0]
