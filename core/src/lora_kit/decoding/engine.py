"""Generating answers."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from lora_kit.common.errors import LoraKitError
from lora_kit.decoding.diffusion import fill_canvases
from lora_kit.decoding.left_to_right import continue_prompts
from lora_kit.decoding.sampler import TokenSampler
from lora_kit.model.network import Network
from lora_kit.settings import DecodeSettings, flag

_DIFFUSION_ONLY = ("steps", "block_length", "confidence", "threshold")


@torch.no_grad()
def generate_ids(
    model: Network, prompts: Sequence[NDArray[np.int64]], settings: DecodeSettings, places: Sequence[int]
) -> list[list[int]]:
    """One batch. A prompt's random numbers depend only on the seed and its entry in `places`."""
    if not model.backbone.is_diffusion and (
        unfit := [flag(name) for name in _DIFFUSION_ONLY if name in settings.given()]
    ):
        raise LoraKitError(
            f"{unfit[0]} is for diffusion backbones, and {model.backbone.name} is not one. Leave it out."
        )
    used = [0 if model.pattern == "encoder-decoder" else len(prompt) for prompt in prompts]
    room = [min(settings.max_new_tokens, (model.max_length or 1 << 62) - length) for length in used]
    if min(room) < 1:
        raise LoraKitError(f"A prompt of {max(used):,} tokens leaves this model no room to answer. Shorten it.")
    sampler = TokenSampler(model, settings, places)
    with model.adapters.using(model.adapters.active, dropout=False):
        return (fill_canvases if model.backbone.is_diffusion else continue_prompts)(
            model, prompts, room, settings, sampler
        )
