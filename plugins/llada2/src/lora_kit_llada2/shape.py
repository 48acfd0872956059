"""Reads a LLaDA2 config."""

from dataclasses import dataclass

from lora_kit.layers import ConfigReader, Shape
from lora_kit_llada2.versions import routes_by_block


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


@dataclass(frozen=True, kw_only=True)
class BlockRoutedShape(LLaDA2Shape):
    """LLaDA2.2's. It has one group, and each block of positions admits only `capacity` experts."""

    capacity: int
    routing_block: int


def read_shape(config: ConfigReader) -> LLaDA2Shape:
    config.require(
        model_type=("llada2_moe",), hidden_act=("silu",), score_function=("sigmoid",), router_dtype=("fp32",)
    )
    config.require(use_rmsnorm=(True,), norm_topk_prob=(True,), moe_router_enable_expert_bias=(True,))
    off = ("use_bias", "use_qkv_bias", "use_sliding_window", "norm_head", "norm_softmax")
    config.require(quantization_config=(), using_split_qkv_in_self_attention=(False,), **dict.fromkeys(off, (False,)))
    capacity = config.get("expert_capacity", int) if routes_by_block(config.values) else None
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
        groups=config.get("n_group", int) if capacity is None else 1,
        groups_per_token=config.get("topk_group", int) if capacity is None else 1,
        routed_scale=config.get("routed_scaling_factor", float),
    )
    if not shape.groups or shape.experts % shape.groups or shape.experts < 2 * shape.groups:
        raise config.refusal("n_group")
    if not 0 < shape.groups_per_token <= shape.groups:
        raise config.refusal("topk_group")
    if not 0 < shape.experts_per_token <= shape.groups_per_token * shape.experts // shape.groups:
        raise config.refusal("num_experts_per_tok")
    config.require(rotary_dim=(shape.rotary_size,))
    if capacity is not None:
        shape = BlockRoutedShape(**vars(shape), capacity=capacity, routing_block=config.get("block_size", int))
        if not shape.experts_per_token <= capacity <= shape.experts:
            raise config.refusal("expert_capacity")
        if not shape.routing_block:
            raise config.refusal("block_size")
    config.report_unread("max_window_layers", "sliding_window", "output_router_logits", "n_group", "topk_group")
    return shape
