"""Reads a LLaDA2 config."""

from dataclasses import dataclass

from lora_kit.layers import ConfigReader, Shape


@dataclass(frozen=True, kw_only=True)
class LLaDA2Shape(Shape):
    rotary_size: int
    qk_norm: bool
    dense_layers: int
    experts: int
    expert_inner: int
    shared_experts: int
    experts_per_token: int
    groups: int
    groups_per_token: int
    routed_scale: float


def read_shape(config: ConfigReader) -> LLaDA2Shape:
    config.require(
        model_type=("llada2_moe",), hidden_act=("silu",), score_function=("sigmoid",), router_dtype=("fp32",)
    )
    config.require(use_rmsnorm=(True,), norm_topk_prob=(True,), moe_router_enable_expert_bias=(True,))
    off = ("use_bias", "use_qkv_bias", "use_sliding_window", "norm_head", "norm_softmax")
    config.require(quantization_config=(), using_split_qkv_in_self_attention=(False,), **dict.fromkeys(off, (False,)))
    config.require(expert_capacity=())
    width = config.get("hidden_size", int)
    heads, key_heads = config.heads("num_attention_heads", "num_key_value_heads")
    head_size = config.get("head_dim", int, width // heads)
    rope = config.rope()
    shape = LLaDA2Shape(
        vocabulary=config.get("vocab_size", int),
        width=width,
        inner=config.get("intermediate_size", int),
        layers=config.get("num_hidden_layers", int),
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        norm_eps=config.get("rms_norm_eps", float),
        rope_theta=float(rope["rope_theta"]),
        tied_head=config.get("tie_word_embeddings", bool, False),
        rotary_size=int(head_size * rope["partial_rotary_factor"]),
        qk_norm=config.get("use_qk_norm", bool, True),
        dense_layers=config.get("first_k_dense_replace", int),
        experts=config.get("num_experts", int),
        expert_inner=config.get("moe_intermediate_size", int),
        shared_experts=config.get("num_shared_experts", int, 0),
        experts_per_token=config.get("num_experts_per_tok", int),
        groups=config.get("n_group", int),
        groups_per_token=config.get("topk_group", int),
        routed_scale=config.get("routed_scaling_factor", float),
    )
    if not shape.groups or shape.experts % shape.groups or shape.experts < 2 * shape.groups:
        raise config.refusal("n_group")
    if not 0 < shape.groups_per_token <= shape.groups:
        raise config.refusal("topk_group")
    if not 0 < shape.experts_per_token <= shape.groups_per_token * shape.experts // shape.groups:
        raise config.refusal("num_experts_per_tok")
    config.require(rotary_dim=(shape.rotary_size,))
    config.report_unread("max_window_layers", "sliding_window", "output_router_logits")
    return shape
