"""Generating on a model: which decoder, with which options, and who keeps the cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lora_kit.common import LoraKitError, check_choice, log
from lora_kit.decoding import AutoregressiveDecoder, CanvasDecoder, Request
from lora_kit.decoding.engine import advance, run_decoders
from lora_kit.layers.padding import pad
from lora_kit.plugin.choices import decoders_of, decoding_options
from lora_kit.plugin.methods import imported
from lora_kit.settings import DecodeSettings, GenerationSettings, flag, split_options

if TYPE_CHECKING:
    from lora_kit.model.model import Model

_LONGEST_ANSWER = 1 << 20


def resolve_decoding(model: Model, options: Mapping[str, Any]) -> DecodeSettings:
    given = split_options(options, decoding_options())[0].given()
    defaults = decoding_options(GenerationSettings)().with_defaults(model.backbone.defaults).for_decoding()
    defaults |= model.notes[None].decoding | model.notes[model.active_adapter].decoding
    if given.get("steps"):  # a set number of passes
        defaults.pop("threshold", None)
    methods = decoders_of(model._installed, model.source, model.pattern)
    name = given.get("decoder") or defaults.get("decoder") or next(iter(methods))
    check_choice(f"For {model.backbone.name}, --decoder", name, methods)
    group, uses = imported(methods[name].options or DecodeSettings), imported(methods[name].target).supported_options
    for option in given:
        if option not in group.options() or (option in CanvasDecoder.supported_options and option not in uses):
            kind = (
                "diffusion backbones"
                if option in CanvasDecoder.supported_options and not model.backbone.is_diffusion
                else "others"
            )
            raise LoraKitError(f"{flag(option)} is for {kind}, not for the decoder '{name}'. Leave it out.")
    settings = group(**given | {"decoder": name}).with_defaults(defaults)
    if not settings.temperature and given.keys() & {"top_k", "top_p"}:
        log.warning("--top-k and --top-p have no effect without a --temperature above 0.")
    return settings


@torch.no_grad()
def generate_batch(model: Model, prompts: Mapping[int, ArrayLike], settings: DecodeSettings) -> list[list[int]]:
    """Answers to prompts, given by their numbers. A prompt's random numbers depend only on its number and the seed."""
    kind = imported(decoders_of(model._installed, model.source, model.pattern)[str(settings.decoder)].target)
    decoders = [kind(model, _request(model, model._checked_ids(ids), settings, n)) for n, ids in prompts.items()]
    with model.using_adapter(model.active_adapter, dropout=False):
        if kind is AutoregressiveDecoder and hasattr(model.module, "generate"):
            for length in {each.request.length for each in decoders}:  # one, unless the model's limit cuts some short
                _run_with_transformers(model, [each for each in decoders if each.request.length == length])
        else:
            run_decoders(model, decoders, model._head_rows)
    answers = [[int(token) for token in decoder.answer[: decoder.request.length]] for decoder in decoders]
    return [next((ids[: at + 1] for at, token in enumerate(ids) if token in model.stop_ids), ids) for ids in answers]


def _request(model: Model, prompt: np.ndarray, settings: DecodeSettings, number: int) -> Request:
    start = model.source.config["decoder_start_token_id"] if model.chat.has_encoder else None
    room = (model.max_length or 1 << 62) - (0 if model.chat.has_encoder else len(prompt))
    if room < 1:
        raise LoraKitError(f"A prompt of {len(prompt):,} tokens leaves this model no room to answer. Shorten it.")
    length, rng = min(settings.max_new_tokens, room), np.random.default_rng([settings.seed, number])
    if length > _LONGEST_ANSWER:
        raise LoraKitError(f"--max-new-tokens is over the limit of {_LONGEST_ANSWER:,}. Lower it.")
    return Request(prompt=prompt, length=length, settings=settings, rng=rng, decoder_start=start)


def _run_with_transformers(model: Model, decoders: Sequence[Any]) -> None:
    """transformers keeps the cache, of whatever kind the model has, and our decoders pick the tokens."""
    from transformers import GenerationConfig, LogitsProcessorList

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        rows = zip(decoders, logits.split(1), strict=True)
        advance([(decoder, decoder.choose(row)) for decoder, row in rows if decoder.answer is None])
        tokens = torch.tensor([decoder.tokens[-1:] for decoder in decoders], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, 0.0)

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
        module.generate(**inputs, logits_processor=LogitsProcessorList([choose]))
    finally:
        module.generation_config = own_config
        for child, training in modes.items():
            child.training = training
