"""Decoding for a causal or encoder-decoder model that cannot use our cache, such as one with sliding windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_kit.decoding.job import Job, advance, choose
from lora_kit.network.padding import pad
from lora_kit.parts import ModelParts


def wants_next_token(job: Job, parts: ModelParts) -> bool:
    """Whether all that its pass asks is the token after a text, which transformers' `generate` can go on supplying."""
    network, (segment, *others) = parts.network, job.segments
    if others or job.region or network.backbone.is_diffusion or not hasattr(network.module, "generate"):
        return False
    plain = network.segment(segment.ids, None, None, segment.source)
    return segment.input_key == plain.input_key and list(segment.rows) == [len(segment.ids) - 1]


def run_with_transformers(parts: ModelParts, jobs: Sequence[Job]) -> None:
    """Run jobs for as long as each adds a token to its text. transformers keeps the cache, and the decoders choose."""
    from transformers import GenerationConfig, LogitsProcessorList

    end_id, pad_id, going = parts.tokens.chat.end_id, parts.tokens.tokenizer.pad_token_id, set(jobs)

    def pick(_: Tensor, logits: Tensor) -> Tensor:
        busy = {at: job.segments[0] for at, job in enumerate(jobs) if job in going and not job.finish_reason}
        advance(choose([jobs[at] for at in busy], logits[list(busy)]))
        tokens = [end_id] * len(jobs)
        for at, before in busy.items():
            going.remove(job := jobs[at])
            with job.failing():
                if job.decoder.answer is None and not job.finish_reason:
                    job.plan_pass()
                    now = job.segments[0]
                    is_longer = np.array_equal(now.ids[:-1], before.ids) and now.source is before.source
                    if is_longer and now.ids[-1] != end_id and wants_next_token(job, parts):
                        tokens[at] = int(now.ids[-1])
                        going.add(job)
        return torch.full_like(logits, -torch.inf).scatter_(1, torch.tensor(tokens, device=logits.device)[:, None], 0.0)

    module: Any = parts.network.module
    first, request = [job.segments[0] for job in jobs], jobs[0].decoder.request
    ids, real = pad([each.ids for each in first], pad_id, left=True)
    inputs = {"input_ids": ids, "attention_mask": real}
    if sources := [each.source for each in first if each.source is not None]:
        inputs = dict(zip(inputs, pad(sources, pad_id), strict=True)) | {"decoder_input_ids": ids}
    config = GenerationConfig(
        max_new_tokens=max(1, request.length - jobs[0].passes),
        eos_token_id=end_id,
        pad_token_id=pad_id,
        decoder_start_token_id=request.decoder_start,
        use_cache=True,
    )
    modes = {child: child.training for child in module.modules()}
    own_config, module.generation_config = module.generation_config, config  # or its penalties would apply
    try:
        module.eval()  # checkpointing keeps blocks in training mode, where they drop the cache
        inputs = {name: tensor.to(parts.network.device) for name, tensor in inputs.items()}
        module.generate(**inputs, logits_processor=LogitsProcessorList([pick]))
    finally:
        module.generation_config = own_config
        for child, training in modes.items():
            child.training = training
