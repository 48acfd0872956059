"""The SDAR models, under the Hub's tensor names, which are Llama's."""

import re
from dataclasses import dataclass

from lora_kit.layers import ConfigReader, LlamaBlock, LlamaShape, SoftmaxMixture

_HARMLESS = (  # for features that are off, for the makers' trainer, or for choosing a kernel
    *("layer_types", "max_window_layers", "sliding_window", "attn_implementation", "fuse_cross_entropy", "debug"),
    *("ep_size", "use_deepep", "micro_forward", "skip_checkpoint", "router_aux_loss_coef", "output_router_logits"),
)


@dataclass(frozen=True, kw_only=True)
class SDARShape(LlamaShape):
    """With experts, `inner` is each one's."""

    experts: int = 0
    experts_per_token: int = 0
    rescale: bool = False


def read_shape(config: ConfigReader) -> SDARShape:
    if config.values.get("model_type") == "sdar_moe":
        config.require(mlp_only_layers=([],), decoder_sparse_step=(1,), mlp_bias=(False,))
        experts, per_token = config.experts("num_experts", "num_experts_per_tok")
        rescale = config.get("norm_topk_prob", bool, False)
        shape = SDARShape.read(
            config, "moe_intermediate_size", experts=experts, experts_per_token=per_token, rescale=rescale
        )
    else:
        shape = SDARShape.read(config)
    config.report_unread("intermediate_size", *_HARMLESS)
    return shape


def read_block_size(config: ConfigReader, name: str) -> int | None:
    """Published configs lack it. Checkpoints with another than the usual one say so in their names."""
    named = re.search(r"-b([1-9]\d{0,3})$", name)
    return config.get("block_size", int, int(named[1]) if named else 0) or None


def make_block(shape: SDARShape) -> LlamaBlock:
    if not shape.experts:
        return shape.block(qk_norm=True)
    mixture = SoftmaxMixture(shape.experts, shape.experts_per_token, shape.width, shape.inner, rescale=shape.rescale)
    return shape.block(qk_norm=True, mlp=mixture)
