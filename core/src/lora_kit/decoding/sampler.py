"""Chooses tokens from logits, and says how sure each choice is."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_kit.decoding.protocol import DecodingModel
from lora_kit.settings import DecodeSettings


class Choice(NamedTuple):
    tokens: Tensor  # [rows]
    probability: Tensor  # [rows]: of those tokens, before temperature, top-k and top-p
    confidence: Tensor  # [rows]: by the measure that --confidence names


class TokenSampler:
    """Applies one request's temperature, top-k, top-p and end penalty. It picks only the model's `allowed_tokens`."""

    def __init__(self, model: DecodingModel, settings: DecodeSettings, rng: np.random.Generator) -> None:
        self._settings, self._rng = settings, rng
        self._bias = torch.where(model.allowed_tokens, 0.0, -torch.inf)  # [vocabulary]
        self._bias[list(model.stop_ids)] = -settings.end_penalty

    def __call__(self, logits: Tensor) -> Choice:
        """logits [rows, vocabulary]"""
        self._bias = self._bias.to(logits.device)
        logits = logits + self._bias
        probabilities = logits.softmax(-1)
        if self._settings.temperature:
            tokens = self._sample(logits)
            probability = probabilities.gather(1, tokens[:, None])[:, 0]
        else:
            probability, tokens = probabilities.max(-1)
        if self._settings.confidence == "margin":
            best = probabilities.topk(2).values
            return Choice(tokens, probability, best[:, 0] - best[:, 1])
        if self._settings.confidence == "entropy":
            return Choice(tokens, probability, -torch.special.entr(probabilities).sum(-1))
        return Choice(tokens, probability, probability)

    def _sample(self, logits: Tensor) -> Tensor:
        settings = self._settings
        ranked, tokens = logits.topk(min(settings.top_k or logits.shape[1], logits.shape[1]))  # [rows, k], best first
        probabilities = ((ranked - ranked[:, :1]) / max(settings.temperature, 1e-30)).softmax(-1)
        if settings.top_p:
            probabilities *= probabilities.cumsum(-1) - probabilities < settings.top_p
        cumulative = probabilities.cumsum(-1)
        uniform = torch.from_numpy(self._rng.random(len(logits))).float().to(logits.device)
        picked = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])
        last_possible = (probabilities > 0).sum(-1, keepdim=True) - 1
        return tokens.gather(1, picked.minimum(last_possible))[:, 0]
