"""Reads a DiffusionGemma config."""

from dataclasses import dataclass

from torch import Tensor

from lora_kit import LoraKitError
from lora_kit.layers import ConfigReader, Shape

_SLIDING, _FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True, kw_only=True)
class GemmaShape(Shape):
    """`key_heads`, `head_size` and `rope_theta` are those of the sliding layers."""

    window: int
    full_layers: tuple[int, ...]
    full_key_heads: int
    full_head_size: int
    full_rope_theta: float
    full_rotary_share: float
    experts: int
    experts_per_token: int
    expert_inner: int
    logit_cap: float

    def capped(self, logits: Tensor) -> Tensor:
        return (logits.float() / self.logit_cap).tanh() * self.logit_cap


def read_shape(whole: ConfigReader) -> GemmaShape:
    whole.require(model_type=("diffusion_gemma",), quantization_config=())
    if not whole.get("tie_word_embeddings", bool, True):
        raise LoraKitError(
            "DiffusionGemma needs tie_word_embeddings, which also ties its encoder to its decoder. Use a checkpoint "
            "that has it, and keep an adapter of the head or the embedding unmerged."
        )
    config = whole.section("text_config")
    config.require(hidden_activation=("gelu_pytorch_tanh",), attention_bias=(False,))
    config.require(use_bidirectional_attention=("vision",), tie_word_embeddings=(True,))
    config.require(attention_k_eq_v=(True,), enable_moe_block=(True,))
    layers, kinds = config.get("num_hidden_layers", int), config.values.get("layer_types")
    is_listed = isinstance(kinds, list) and len(kinds) == layers and all(kind in (_SLIDING, _FULL) for kind in kinds)
    if not kinds or not is_listed or kinds[-1] != _FULL:
        raise config.refusal("layer_types")
    full_layers = tuple(layer for layer, kind in enumerate(kinds) if kind == _FULL)
    heads, key_heads = config.heads("num_attention_heads", "num_key_value_heads")
    head_size = config.get("head_dim", int)
    full_key_heads, full_head_size = _full_heads(config, full_layers, key_heads, head_size)
    sliding, full = (config.section("rope_parameters").section(kind) for kind in (_SLIDING, _FULL))
    sliding.require(rope_type=("default",), partial_rotary_factor=(1,), factor=())
    full.require(factor=(1,))
    if full.values.get("rope_type") != "proportional":
        raise full.refusal("rope_type")
    shape = GemmaShape(
        vocabulary=config.get("vocab_size", int),
        width=config.get("hidden_size", int),
        inner=config.get("intermediate_size", int),
        layers=layers,
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        rope_theta=sliding.get("rope_theta", float),
        tied_head=True,
        window=config.get("sliding_window", int),
        full_layers=full_layers,
        full_key_heads=full_key_heads,
        full_head_size=full_head_size,
        full_rope_theta=full.get("rope_theta", float),
        full_rotary_share=full.get("partial_rotary_factor", float, 1.0),
        experts=config.get("num_experts", int),
        experts_per_token=config.get("top_k_experts", int),
        expert_inner=config.get("moe_intermediate_size", int),
        logit_cap=config.get("final_logit_softcapping", float, 30.0),
    )
    is_usable = {
        "top_k_experts": 0 < shape.experts_per_token <= shape.experts,
        "num_global_key_value_heads": full_key_heads and heads % full_key_heads == 0,
        "sliding_window": shape.window,
        "final_logit_softcapping": shape.logit_cap,
    }
    for key in (key for key, usable in is_usable.items() if not usable):
        raise config.refusal(key)
    config.report_unread("layer_types")
    whole.report_unread("vision_config", "vision_soft_tokens_per_image")
    return shape


def _full_heads(config: ConfigReader, full_layers: tuple[int, ...], key_heads: int, size: int) -> tuple[int, int]:
    """The full layers' key heads and head size. The Hub's config names them, and transformers saves them by layer."""
    named = config.get("num_global_key_value_heads", int, key_heads), config.get("global_head_dim", int, 512)
    if "per_layer_config" not in config.values:
        return named
    layers = config.section("per_layer_config")
    found = {int(key) if key.isdecimal() else -1: layers.section(key) for key in layers.values}
    sizes = {(own.get("num_key_value_heads", int, key_heads), own.get("head_dim", int, size)) for own in found.values()}
    others = {key for own in found.values() for key in own.values} - {"num_key_value_heads", "head_dim"}
    if found and (found.keys() != set(full_layers) or len(sizes) > 1 or others):
        raise config.refusal("per_layer_config")
    return sizes.pop() if found else (key_heads, size)
