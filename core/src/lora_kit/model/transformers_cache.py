"""Decoding for a causal or encoder-decoder model that cannot use our cache, such as one with sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lora_kit.decoding.scheduler import Job, advance, choose
from lora_kit.layers.padding import pad

if TYPE_CHECKING:
    from lora_kit.model.model import Model


def run_with_transformers(model: Model, jobs: Sequence[Job]) -> None:
    """Run jobs of one length to their end. transformers keeps the cache, and our decoders pick the tokens."""
    from transformers import GenerationConfig, LogitsProcessorList

    decoders: list[Any] = [job.generation.decoder for job in jobs]
    first, end_id = [job.segments for job in jobs], model.chat.end_id

    def pick(_: Tensor, logits: Tensor) -> Tensor:
        busy = [at for at, each in enumerate(decoders) if each.answer is None and not jobs[at].generation.finish_reason]
        for at in busy:
            jobs[at].segments = first[at]  # which has one row, as every step does
        advance(choose([jobs[at] for at in busy], logits[busy]))
        tokens = [
            [decoders[at].tokens[-1] if at in busy and decoders[at].tokens else end_id] for at in range(len(jobs))
        ]
        return torch.full_like(logits, -torch.inf).scatter_(1, torch.tensor(tokens, device=logits.device), 0.0)

    module: Any = model.module
    request, pad_id = decoders[0].request, model.tokenizer.pad_token_id
    ids, real = pad([decoder.request.prompt for decoder in decoders], pad_id, left=request.decoder_start is None)
    config = GenerationConfig(
        max_new_tokens=request.length,
        eos_token_id=sorted(model.stop_ids),
        pad_token_id=pad_id,
        decoder_start_token_id=request.decoder_start,
        use_cache=True,
    )
    modes = {child: child.training for child in module.modules()}
    own_config, module.generation_config = module.generation_config, config  # or its penalties would apply
    try:
        module.eval()  # checkpointing keeps blocks in training mode, where they drop the cache
        inputs = {"input_ids": ids.to(model.device), "attention_mask": real.to(model.device)}
        module.generate(**inputs, logits_processor=LogitsProcessorList([pick]))
    finally:
        module.generation_config = own_config
        for child, training in modes.items():
            child.training = training
