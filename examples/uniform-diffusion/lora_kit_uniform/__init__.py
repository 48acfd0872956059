"""Uniform diffusion on a Llama-shaped model: noise replaces tokens with random ones, so there is no mask token.

pip install examples/uniform-diffusion
lora-kit init uniform --output toy
lora-kit train toy --data train.jsonl --output run --least-noise 0.2
lora-kit generate run --prompt "..." --steps 4 --keep-above 0.8
"""

from lora_kit.plugin import Backbone, Loaded, LoadRequest, Method, hookimpl
from lora_kit.plugin.packed import checkpointing, hidden_hook, mask_format  # noqa: F401

SIZES = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


@hookimpl
def backbones() -> list[Backbone]:
    toy = {"model_type": "uniform", "num_attention_heads": 4, **SIZES}
    return [Backbone(name="uniform", model_types=("uniform",), noise="tokens", toy_config=toy)]


@hookimpl
def load(request: LoadRequest) -> Loaded:
    from lora_kit.layers import ConfigReader, LlamaModel, load_packed

    config = ConfigReader(request.source, "uniform")
    config.require(model_type=("uniform", "llama"), hidden_act=("silu",))
    return load_packed(lambda: LlamaModel(config.shape()), request)


@hookimpl
def objective() -> Method:
    return Method("uniform", f"{__name__}.methods:UniformDiffusion", f"{__name__}.options:NoiseOptions")


@hookimpl
def decoders() -> list[Method]:
    return [Method("refine", f"{__name__}.methods:Refine", f"{__name__}.options:RefineOptions", default=True)]
