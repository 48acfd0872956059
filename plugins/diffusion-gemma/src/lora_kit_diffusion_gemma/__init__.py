"""DiffusionGemma: one set of weights reads clean text causally, and denoises a canvas of random tokens."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

from lora_kit.plugin import Backbone, Loaded, LoadRequest, LoraTargets, Method, ParallelPlan, hookimpl
from lora_kit.plugin.packed import checkpointing, hidden_hook, mask_format  # noqa: F401

if TYPE_CHECKING:
    from lora_kit_diffusion_gemma.model import DiffusionGemma

DIFFUSION_GEMMA = Backbone(
    name="diffusion-gemma",
    hub_id="google/diffusiongemma-26B-A4B-it",
    model_types=("diffusion_gemma",),
    pattern="open-block",
    block_size=256,
    block_size_key="canvas_length",
    blocks_from_answer=True,
    noise="tokens",
    end_tokens=("<turn|>",),
    toy_config={
        "model_type": "diffusion_gemma",
        "canvas_length": 8,
        "text_config": {
            "vocab_size": 320,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 16,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "head_dim": 8,
            "num_global_key_value_heads": 2,
            "global_head_dim": 16,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            },
        },
    },
    defaults={"lr": 1.5e-4, "temperature": 1.0},
)
ROLES = {
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "output",
    r"mlp\.gate_proj": "gate",
    r"mlp\.up_proj": "up",
    r"mlp\.down_proj": "down",
}
_VISION = r"^model\.encoder\.(vision_tower|embed_vision)\."


@hookimpl
def backbones() -> list[Backbone]:
    return [DIFFUSION_GEMMA]


@hookimpl
def load(request: LoadRequest) -> Loaded:
    from lora_kit.layers import ConfigReader, load_packed
    from lora_kit_diffusion_gemma.model import DiffusionGemma
    from lora_kit_diffusion_gemma.shape import read_shape

    config = ConfigReader(request.source, DIFFUSION_GEMMA.name)
    canvas = config.get("canvas_length", int, DIFFUSION_GEMMA.block_size)
    shape, longest = read_shape(config), config.section("text_config").get("max_position_embeddings", int, 131_072)
    loaded = load_packed(lambda: DiffusionGemma(shape), request, max_length=longest, unused=[_VISION])
    return dataclasses.replace(loaded, block_size=canvas, adjust_logits=shape.capped)


@hookimpl
def lora_config() -> LoraTargets:
    from peft import LoraConfig

    unrouted = r".*\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj"
    shared = ("embed_tokens", "layers", "norm")
    twins = {f"model.decoder.{name}": f"model.encoder.language_model.{name}" for name in shared}
    return LoraTargets(config=LoraConfig(r=16, lora_alpha=32, target_modules=unrouted), roles=ROLES, twins=twins)


@hookimpl
def parallel_plan(module: DiffusionGemma) -> ParallelPlan:
    return ParallelPlan(
        columns=("[qkv]_proj", r"mlp\.(gate|up)_proj", "gate_up_proj"),
        rows=("o_proj", r"(mlp|experts)\.down_proj"),
        fused={"gate_up_proj": (1, 1)},
        counts={"key-value heads": math.gcd(module.shape.key_heads, module.shape.full_key_heads)},
    )


@hookimpl
def objective() -> Method:
    return Method("canvas", f"{__name__}.canvas_loss:CanvasLoss", f"{__name__}.options:CanvasOptions")


@hookimpl
def decoders() -> list[Method]:
    decoder, options = f"{__name__}.decoder:EntropyBoundDecoder", f"{__name__}.options:EntropyBoundOptions"
    return [Method("entropy-bound", decoder, options, default=True)]
