"""Token-by-token decoding, for backbones that are not diffusion models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.decoding.sampler import TokenSampler
from lora_kit.layers.padding import pad
from lora_kit.model.network import Network
from lora_kit.settings import DecodeSettings


def continue_prompts(
    model: Network,
    prompts: Sequence[NDArray[np.int64]],
    room: Sequence[int],
    settings: DecodeSettings,
    sampler: TokenSampler,
) -> list[list[int]]:
    answers: dict[int, list[int]] = {}
    decode = _with_transformers if hasattr(model.module, "generate") else _without_cache
    for length in set(room):  # one length, unless the model's limit cuts some short
        indices = [index for index, own in enumerate(room) if own == length]
        for index, ids in zip(indices, decode(model, prompts, indices, length, sampler), strict=True):
            end = next((at for at, token in enumerate(ids) if token in model.chat.stop_ids), len(ids))
            answers[index] = ids[: end + 1]
    return [answers[index] for index in range(len(prompts))]


def _with_transformers(
    model: Network, prompts: Sequence[NDArray[np.int64]], indices: list[int], length: int, sampler: TokenSampler
) -> list[list[int]]:
    """transformers runs the cache, whatever kind the model has, and our sampler picks the tokens."""
    from transformers import GenerationConfig, LogitsProcessorList

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -torch.inf).scatter_(1, sampler(logits, indices).tokens[:, None], 0.0)

    module: Any = model.module
    has_encoder, pad_id = model.pattern == "encoder-decoder", model.tokenizer.pad_token_id
    ids, real = pad([prompts[index] for index in indices], pad_id, left=not has_encoder)
    config = GenerationConfig(
        max_new_tokens=length,
        eos_token_id=sorted(model.chat.stop_ids),
        pad_token_id=pad_id,
        decoder_start_token_id=model.source.config.get("decoder_start_token_id"),
        use_cache=True,
    )
    modes = {child: child.training for child in module.modules()}
    own_config, module.generation_config = module.generation_config, config  # or its penalties would fill our blanks
    try:
        module.eval()  # checkpointing keeps blocks in training mode, where they drop the cache
        output = module.generate(
            input_ids=ids.to(model.device),
            attention_mask=real.to(model.device),
            logits_processor=LogitsProcessorList([choose]),
        )
    finally:
        module.generation_config = own_config
        for child, training in modes.items():
            child.training = training
    return output[:, 1 if has_encoder else ids.shape[1] :].tolist()


def _without_cache(
    model: Network, prompts: Sequence[NDArray[np.int64]], indices: list[int], length: int, sampler: TokenSampler
) -> list[list[int]]:
    answers: dict[int, list[int]] = {index: [] for index in indices}
    start = [model.source.config["decoder_start_token_id"]] if model.pattern == "encoder-decoder" else []
    busy = indices
    while busy := [i for i in busy if len(answers[i]) < length and not model.chat.stop_ids & set(answers[i][-1:])]:
        sequences = [[*(start or prompts[index]), *answers[index]] for index in busy]
        segments = [
            model.segment(ids, [len(ids) - 1], source=prompts[index] if start else None)
            for index, ids in zip(busy, sequences, strict=True)
        ]
        for index, token in zip(busy, sampler(model.head(model.states(segments)), busy).tokens.tolist(), strict=True):
            answers[index].append(token)
    return list(answers.values())
