"""Random checkpoints at the real models' sizes, and at a quarter of their widths."""

import json
from pathlib import Path
from typing import Any

import lora_kit
from lora_kit_diffusion_gemma import DIFFUSION_GEMMA

TOYS = Path(__file__).parents[1] / "tests/reference"


def _sizes(width: int, inner: int, layers: int, heads: int, key_heads: int, vocabulary: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
    }


_ROUTING = {
    "head_dim": 128,
    "rotary_dim": 64,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}
_LLADA = {"d_model": 4096, "mlp_hidden_size": 12288, "n_layers": 32, "n_heads": 32, "n_kv_heads": 32}
# The toy checkpoints have the real configs in all but these sizes.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "dream-quarter": ("dream", _sizes(896, 4736, 28, 7, 1, 38_016)),
    "dream-even": ("dream", _sizes(1024, 4736, 28, 8, 2, 38_016)),  # two processes can split its heads
    "dream-7b": ("dream", _sizes(3584, 18_944, 28, 28, 4, 152_064)),
    "llada-8b": ("llada", {**_LLADA, "vocab_size": 126_464, "embedding_size": 126_464}),
    "sdar-8b": ("sdar", {**_sizes(4096, 12_288, 36, 32, 8, 151_936), "head_dim": 128}),
    "llada2-quarter": ("llada2", {**_sizes(512, 1280, 20, 4, 1, 39_296), **_ROUTING, "moe_intermediate_size": 128}),
    "llada2-even": ("llada2", {**_sizes(512, 1280, 20, 4, 2, 39_296), **_ROUTING, "moe_intermediate_size": 128}),
    "llada2-mini": ("llada2", {**_sizes(2048, 5120, 20, 16, 4, 157_184), **_ROUTING, "moe_intermediate_size": 512}),
    "dream-small": ("dream", _sizes(256, 1344, 8, 4, 1, 3200)),  # its head has the real one's share of the weights
    "dream-thin": ("dream", _sizes(64, 128, 28, 4, 2, 320)),  # so that a pass is nearly all Python
    "llada2-thin": ("llada2", {"num_hidden_layers": 20, "max_position_embeddings": 4096}),
    "dream-toy": ("dream", _sizes(64, 128, 2, 4, 2, 30_016)),
    "llada2-toy": ("llada2", {"vocab_size": 30_016, "max_position_embeddings": 4096}),
}
SIZES = {
    "full": {"dream": "dream-7b", "llada2": "llada2-mini"},
    **{size: {family: f"{family}-{size}" for family in ("dream", "llada2")} for size in ("quarter", "toy")},
}


def write_config(name: str, parent: Path) -> tuple[Path, Path]:
    """The family's toy checkpoint, whose tokenizer serves, and this size's config."""
    family, sizes = MODELS[name]
    toy, config = TOYS / family / "model", parent / f"{name}.json"
    parent.mkdir(parents=True, exist_ok=True)
    config.write_text(json.dumps(json.loads((toy / "config.json").read_text()) | sizes))
    return toy, config


def write_gemma_config(parent: Path) -> tuple[Path, Path]:
    """The same for DiffusionGemma, which has no toy checkpoint and borrows a tokenizer."""
    toy, config = DIFFUSION_GEMMA.toy_config or {}, parent / "diffusion-gemma.json"
    text = toy["text_config"] | _sizes(2816, 2112, 30, 16, 8, 262_144)
    text |= {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2, "sliding_window": 1024}
    text |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    text |= {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5}
    config.write_text(json.dumps({**toy, "canvas_length": 256, "text_config": text}))
    return TOYS / "nemotron/model", config


def write_random(name: str, parent: Path) -> Path:
    if not (parent / name).exists():
        toy, config = write_config(name, parent)
        backbone = {"llada": "llada1"}.get(toy.parent.name, toy.parent.name)
        lora_kit.init(backbone, parent / name, model_config=config, tokenizer=toy)
    return parent / name
