"""Makes a decoder's request of a prompt, within the model's limits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lora_kit.common import LoraKitError
from lora_kit.decoding.decoder import Request
from lora_kit.parts import ModelParts
from lora_kit.settings import DecodeSettings

LONGEST_ANSWER = 1 << 20


def make_request(
    parts: ModelParts, prompt: Any, settings: DecodeSettings, stream: Sequence[int], canvas: Any
) -> Request:
    tokens, has_encoder = parts.tokens, parts.tokens.chat.has_encoder
    ids = tokens.prompt_ids(prompt) if canvas is None or len(prompt) else np.empty(0, dtype=np.int64)
    start = parts.source.config["decoder_start_token_id"] if has_encoder else None
    room = (tokens.max_length or 1 << 62) - (0 if has_encoder else len(ids))
    if room < 1:
        problem = f"A prompt of {len(ids):,} tokens leaves this model no room to answer. Shorten it."
        raise LoraKitError(problem, code="context_length_exceeded")
    if canvas is not None:
        canvas = tokens.checked(np.concatenate([ids, canvas]))[len(ids) :]
        if tokens.mask_id not in canvas:
            raise LoraKitError("There is no gap to fill. Give a masked-diffusion backbone a text that has one.")
    length = min(settings.max_new_tokens, room) if canvas is None else len(canvas)
    if length > LONGEST_ANSWER:
        problem = f"--max-new-tokens is over the limit of {LONGEST_ANSWER:,}. Lower it."
        raise LoraKitError(problem, option="max_new_tokens")
    rng = np.random.default_rng([settings.seed, *stream])
    barred = parts.network.loaded.barred.union(() if canvas is None else tokens.chat.vocabulary.control_ids)
    return Request(
        prompt=ids,
        length=length,
        settings=settings,
        rng=rng,
        canvas=canvas,
        decoder_start=start,
        barred=barred,
        held=tokens.hold(ids),
    )
