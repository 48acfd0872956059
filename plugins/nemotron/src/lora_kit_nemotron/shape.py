"""Reads a Nemotron-Labs-Diffusion config."""

from dataclasses import dataclass

from lora_kit.layers import ConfigReader, Shape

_ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "max_position_embeddings", "llama_4_scaling_beta"),
    *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
}


@dataclass(frozen=True, kw_only=True)
class NemotronShape(Shape):
    yarn_factor: float
    original_length: int
    fast_turns: float
    slow_turns: float
    query_growth: float


def read_shape(config: ConfigReader) -> NemotronShape:
    config.require(model_type=("nemotron_labs_diffusion",), dlm_paradigm=("bidirectional", "block_diff"))
    config.require(hidden_act=("silu",), attention_bias=(False,), mlp_bias=(False,))
    config.require(sliding_window=(), quantization_config=())
    rope, given = config.section("rope_parameters"), config.rope("yarn")
    config.require(rope_scaling=(rope.values,))  # the older name
    if unknown := sorted(given.keys() - _ROPE_KEYS):
        raise rope.refusal(unknown[0])
    if given["partial_rotary_factor"] != 1:
        raise (rope if "partial_rotary_factor" in rope.values else config).refusal("partial_rotary_factor")
    factor = rope.get("factor", float) if given["rope_type"] == "yarn" else 1.0
    if factor > 1 and (not given.get("mscale") or given["mscale"] != given.get("mscale_all_dim")):
        raise rope.refusal("mscale")  # which would change the amplitudes
    for key in ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow"):
        if given.get(key) == 0:
            raise rope.refusal(key)
    shape = NemotronShape(
        **vars(config.shape("yarn")),
        yarn_factor=factor,
        original_length=rope.get("original_max_position_embeddings", int),
        fast_turns=rope.get("beta_fast", float, 32.0),
        slow_turns=rope.get("beta_slow", float, 1.0),
        query_growth=rope.get("llama_4_scaling_beta", float, 0.0),
    )
    config.report_unread("ar_loss_weight", "dlm_loss_weight", "dp_varying_mask_ratio", "attn_implementation")
    return shape
