"""The pass of Llama and its closest kin, on core's layers and transformers' own modules."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lora_kit.layers import Batch, Rotary, gated_mlp, project, rms_norm
from lora_kit_transformers.packing import attention_for, can_pack

_TYPES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class _GivenRotary(Rotary):
    values: tuple[float, ...] = field(hash=False)

    def frequencies(self) -> Tensor:
        return torch.tensor(self.values)


def packed_states(module: Any) -> Callable[[Batch], Tensor] | None:
    """None for a model that does anything else than they do."""
    config = module.config
    has_window = getattr(config, "sliding_window", None)
    if not can_pack(config) or config.model_type not in _TYPES or config.hidden_act != "silu" or has_window:
        return None
    rotary = module.model.rotary_emb
    if rotary.attention_scaling != 1 or rotary.inv_freq.is_meta:
        return None
    return functools.partial(
        _states, module.model, _GivenRotary(2 * len(rotary.inv_freq), 0, tuple(rotary.inv_freq.tolist()))
    )


def _states(model: Any, rotary: Rotary, batch: Batch) -> Tensor:
    x, layers = model.embed_tokens(batch.ids), list(model.layers)  # [tokens, width]
    tokens, norms_heads = len(x), model.config.model_type == "qwen3"
    for layer in layers:
        attention, mlp = layer.self_attn, layer.mlp
        projected = project(_normed(x, layer.input_layernorm), attention.q_proj, attention.k_proj, attention.v_proj)
        query, key, value = (part.view(tokens, -1, attention.head_dim) for part in projected)
        if norms_heads:
            query, key = _normed(query, attention.q_norm), _normed(key, attention.k_norm)
        mixed = attention_for(attention)(rotary(query, batch), rotary(key, batch), value, batch)
        if layer is layers[-1]:
            x, mixed = x[batch.rows], mixed[batch.rows]
        x = x + project(mixed, attention.o_proj)[0]
        x = x + gated_mlp(_normed(x, layer.post_attention_layernorm), mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    return _normed(x, model.norm)


def _normed(x: Tensor, norm: Any) -> Tensor:
    return rms_norm(x, norm.weight, norm.variance_epsilon)
