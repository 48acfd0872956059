"""What llama.cpp's diffusion architectures compute, and refusing a model that needs anything else."""

from dataclasses import dataclass

import torch

from lora_kit import LoraKitError, Model
from lora_kit.layers import PackedAttention, PackedModel, Rotary, Shape, SoftmaxMixture


@dataclass(frozen=True)
class Architecture:
    """A pre-norm transformer with full attention, plain rotary positions and a SiLU-gated MLP."""

    name: str
    qkv_bias: bool = False
    qk_norm: bool = False
    has_experts: bool = False
    adjacent_pairs: bool = False
    """Whether it rotates neighbouring values of a head together. We rotate its two halves."""
    can_tie: bool = True


ARCHITECTURES = {
    "dream": Architecture("dream", qkv_bias=True),
    "llada": Architecture("llada", adjacent_pairs=True),
    "llada-moe": Architecture("llada-moe", qk_norm=True, has_experts=True, can_tie=False),
}
ELSEWHERE = "Run it with lora-kit, or write it as safetensors with `lora-kit merge`."


def refusal(model: Model, feature: str) -> LoraKitError:
    return LoraKitError(
        f"{model.source.name} has {feature}, which llama.cpp's {model.backbone.gguf_architecture} architecture does "
        f"not compute. {ELSEWHERE}"
    )


def architecture_of(model: Model) -> Architecture:
    """The one that the backbone names, once this checkpoint's layers are known to fit it."""
    backbone = model.backbone
    if not backbone.is_diffusion:
        raise LoraKitError(
            f"export is for diffusion models, and {backbone.name} writes left to right. Run `lora-kit merge`, then "
            "llama.cpp's convert_hf_to_gguf.py on the result."
        )
    if model.pattern != "full":
        raise LoraKitError(
            f"The {backbone.name} backbone has {model.pattern} attention, and llama.cpp's diffusion models have only "
            f"full attention. {ELSEWHERE}"
        )
    if backbone.gguf_architecture not in ARCHITECTURES or not isinstance(model.module, PackedModel):
        raise LoraKitError(
            f"The {backbone.name} backbone is none of the architectures that export writes for llama.cpp "
            f"({', '.join(ARCHITECTURES)}). {ELSEWHERE}"
        )
    if "vision_config" in model.source.config:
        raise refusal(model, "a vision tower")
    architecture = ARCHITECTURES[backbone.gguf_architecture]
    if feature := _foreign_feature(model, architecture):
        raise refusal(model, feature)
    return architecture


def shape_of(model: Model) -> Shape:
    assert isinstance(model.module, PackedModel)
    return model.module.shape


def mixtures_of(model: Model) -> list[SoftmaxMixture]:
    return [module for module in model.module.modules() if isinstance(module, SoftmaxMixture)]


def _foreign_feature(model: Model, architecture: Architecture) -> str | None:
    """Of those that have no tensor to show for them."""
    shape, modules, mixtures = shape_of(model), list(model.module.modules()), mixtures_of(model)
    attention = [module for module in modules if isinstance(module, PackedAttention)]
    rotaries = {value for module in modules for value in vars(module).values() if isinstance(value, Rotary)}
    plain = Rotary(shape.head_size, shape.rope_theta).frequencies()
    features = {
        "noise other than a mask token": model.mask_id is None,
        f"a shift of {model.backbone.shift} positions": model.backbone.shift not in (0, 1),
        "a sliding window": any(each.window for each in attention),
        "its own scale of attention scores": any(each.scale not in (None, shape.head_size**-0.5) for each in attention),
        "partial rotary positions": any(each.size != shape.head_size for each in rotaries),
        "rope scaling": any(not torch.equal(each.frequencies(), plain) for each in rotaries),
        "a head_dim that is not hidden_size / heads": shape.heads * shape.head_size != shape.width,
        "expert weights that are rescaled": any(each.rescale for each in mixtures),
        "routed experts": bool(mixtures) and not architecture.has_experts,
        "layers without routed experts": architecture.has_experts and len(mixtures) != shape.layers,
    }
    return next((feature for feature, is_present in features.items() if is_present), None)
