"""The LLaDA-MoE model, under the Hub's tensor names, which are Llama's."""

from dataclasses import dataclass

from lora_kit.layers import ConfigReader, LlamaBlock, LlamaModel, LlamaShape, SoftmaxMixture


@dataclass(frozen=True, kw_only=True)
class MoEShape(LlamaShape):
    """`inner` is each expert's."""

    experts: int
    experts_per_token: int
    qk_norm: bool


def read_moe_shape(config: ConfigReader) -> MoEShape:
    config.require(moe_router_score_function=("softmax",), moe_router_enable_expert_bias=(False,), mlp_bias=(False,))
    config.require(shared_expert_intermediate_size=(0,), clip_qkv=(), routed_scaling_factor=(1,))
    config.require(router_num_group=(), router_topk_group=())
    experts, per_token = config.experts("num_experts", "num_experts_per_tok")
    qk_norm = config.get("qk_layernorm", bool, False)
    shape = MoEShape.read(
        config, "expert_intermediate_size", experts=experts, experts_per_token=per_token, qk_norm=qk_norm
    )
    config.require(moe_layer_freq=([1] * shape.layers,))
    # The makers' code never rescales the experts' weights, whatever norm_topk_prob says.
    config.report_unread("norm_topk_prob", "dense_intermediate_size", "router_aux_loss_coef", "output_router_logits")
    return shape


def _make_block(shape: MoEShape) -> LlamaBlock:
    mixture = SoftmaxMixture(shape.experts, shape.experts_per_token, shape.width, shape.inner, rescale=False)
    return shape.block(qk_norm=shape.qk_norm, mlp=mixture)


class LLaDAMoE(LlamaModel):
    def __init__(self, shape: MoEShape) -> None:
        super().__init__(shape, _make_block)
