"""Makes sure that the head, called by itself, gives the model's own logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lora_kit import LoraKitError
from lora_kit.plugin import Backbone


def logit_adjustment(module: Any) -> Callable[[Tensor], Tensor] | None:
    """What the model's forward pass does after its head."""
    config = module.config.get_text_config()
    if hasattr(module, "final_logits_bias"):
        return lambda logits: logits + module.final_logits_bias[0].to(logits)
    if cap := getattr(config, "final_logit_softcapping", None):
        return lambda logits: torch.tanh(logits / cap) * cap
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return None if scale == 1 else lambda logits: logits * scale


@torch.no_grad()
def check_model(module: Any, backbone: Backbone, adjust: Callable[[Tensor], Tensor] | None, name: str) -> None:
    """Refuse a model that would train wrongly with no sign of it. Costs one pass over eight tokens."""
    ids = torch.tensor([[11, 12, 13, 14], [11, 12, 13, 15]], device=module.device)
    inputs = (
        {"input_ids": ids[[0, 0]], "decoder_input_ids": ids}
        if backbone.pattern == "encoder-decoder"
        else {"input_ids": ids}
    )
    raw: list[Tensor] = []
    with module.get_output_embeddings().register_forward_hook(lambda _, __, output: raw.append(output.clone())):
        logits = module(**inputs).logits.float()
    tolerance = 8 * torch.finfo(module.dtype).eps * float(logits.abs().max())
    ours = (adjust(raw[0]) if adjust else raw[0]).to(logits) if raw else None
    if ours is None or ours.shape != logits.shape or (ours - logits).abs().max() > tolerance:
        raise LoraKitError(
            f"{name} changes its logits after its head in a way that {backbone.name} does not know. "
            "It needs its own plugin."
        )
    leak = float((logits[0, :3] - logits[1, :3]).abs().max())  # from the last token to those before it
    if leak == 0 if backbone.is_diffusion else leak > max(tolerance, 1e-4):
        sees = "does not see" if backbone.is_diffusion else "sees"
        raise LoraKitError(
            f"{name} {sees} later tokens, so it is not a {backbone.name}. "
            "Choose another --backbone, or install its plugin."
        )
