"""A config.json for the model, from the file's metadata, its tensors' sizes and the user's own values."""

import contextlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from lora_kit import LoraKitError
from lora_kit_apr.container import Container, Entry
from lora_kit_apr.names import EMBEDDING, NORM

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM"}
_SPELLINGS = {
    "hidden_size": ("hidden_dim", "d_model", "n_embd"),
    "num_hidden_layers": ("num_layers", "n_layers", "n_layer"),
    "num_attention_heads": ("num_heads", "n_heads", "n_head"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads"),
    "head_dim": (),
    "vocab_size": ("n_vocab",),
    "intermediate_size": ("ffn_dim", "intermediate_dim", "n_inner"),
    "max_position_embeddings": ("max_seq_len", "context_length", "n_ctx"),
    "rope_theta": (),
    "rms_norm_eps": ("layer_norm_eps", "norm_eps"),
}
_VAGUE = ("auto", "unknown", "transformer")  # import options that writers leave in place of an architecture
_FLOATS = ("rope_theta", "rms_norm_eps")


class Metadata:
    """The file's facts under any of their spellings. The user's come first."""

    def __init__(self, container: Container, given: Mapping[str, Any]) -> None:
        self.path, own = container.path, container.metadata
        nested: Any = {}
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            nested = json.loads(own.get("model_config", "{}"))  # entrenar's trainer keeps its config as a string
        prefixed = {key.removeprefix("model."): value for key, value in own.items()}
        rope = given.get("rope_parameters")
        self._places = [place for place in (given, rope, own, prefixed, nested) if isinstance(place, Mapping)]

    def every(self, *keys: str) -> list[Any]:
        return [place[key] for place in self._places for key in keys if place.get(key) is not None]

    def get(self, *keys: str) -> Any:
        return next(iter(self.every(*keys)), None)

    def number(self, key: str) -> Any:
        value = self.get(key, *_SPELLINGS[key])
        kinds = (int, float) if key in _FLOATS else (int,)
        if value is not None and not (type(value) in kinds and 0 < value < 2**53):
            raise self.problem(f"has {key}={value!r:.40}")
        return float(value) if value and key in _FLOATS else value

    def token_id(self, *keys: str) -> int | None:
        """A config may list several end tokens. Then the file's own is taken, or failing that the first."""
        values = self.every(*keys)
        values += [value[0] for value in values if value and isinstance(value, list)]
        return next((value for value in values if type(value) is int and value >= 0), None)

    def problem(self, what: str) -> LoraKitError:
        return LoraKitError(f"{self.path} {what}. Give the original model's config.json with --model-config.")


def read_config(metadata: Metadata, entries: Mapping[str, Entry], given: Mapping[str, Any]) -> dict[str, Any]:
    model_type = _model_type(metadata, given)
    stated = {key: value for key in _SPELLINGS if (value := metadata.number(key))}
    # No tensor shows these, and a guess would load and be wrong.
    if absent := [key for key in ("num_attention_heads", *_FLOATS) if key not in stated]:
        raise metadata.problem(f"does not say its {', '.join(absent)}")
    sizes = _sizes(metadata, entries, stated["num_attention_heads"])
    for key, size in sizes.items():
        if stated.get(key, size) != size:
            raise metadata.problem(f"has {key}={stated[key]}, but its tensors show {size}")
    is_scaled = stated["rope_theta"] == 500_000 and stated.get("max_position_embeddings", 0) > 8192
    if model_type == "llama" and is_scaled and not {"rope_scaling", "rope_parameters"} & given.keys():
        raise metadata.problem("looks like Llama 3.1 or later, whose rope_scaling this format does not keep")
    config = {"architectures": [_CLASSES[model_type]], "hidden_act": "silu", **sizes, **stated}
    if model_type == "llama":
        config["attention_bias"] = "model.layers.0.self_attn.q_proj.bias" in entries
    for key in ("bos_token_id", "eos_token_id"):
        value = metadata.token_id(f"tokenizer.{key}", key)
        config[key] = value if value is not None and value < sizes["vocab_size"] else None
    return {
        **config,
        **{key: value for key, value in given.items() if key not in ("rope_type", "auto_map", "architectures")},
        "model_type": model_type,
    }


def expected_shape(name: str, config: Mapping[str, Any], values: int) -> tuple[int, ...]:
    """Of a tensor with so many values. Only its product is checked here: loading checks the rest."""
    width = config["hidden_size"]
    if name.endswith(("bias", "norm.weight", "inv_freq")) or values % width:
        return (values,)
    return (
        (width, values // width) if name.endswith(("o_proj.weight", "down_proj.weight")) else (values // width, width)
    )


def _model_type(metadata: Metadata, given: Mapping[str, Any]) -> str:
    stated = [*metadata.every("hf_model_type", "hf_architecture", "architecture"), *metadata.every("model_type")]
    named = [name for name in (given.get("model_type"), *stated) if name and str(name).lower() not in _VAGUE]
    spellings = {spelt.lower(): name for name, own_class in _CLASSES.items() for spelt in (name, own_class)}
    spellings |= dict.fromkeys(("qwen2.5", "dream", "dreammodel"), "qwen2")  # which have its shape
    if not named:
        raise metadata.problem("does not say its architecture")
    if found := spellings.get(str(named[0]).lower()):
        return found
    raise LoraKitError(
        f"{metadata.path} holds a model of the kind {named[0]!r:.40}, and only Llama- and Qwen2-shaped ones are read. "
        "Export it as safetensors or, if it is one of those, give its model_type with --model-config."
    )


def _sizes(metadata: Metadata, entries: Mapping[str, Entry], heads: int) -> dict[str, int]:
    """From counts of values, since some writers guess shapes."""

    def quotient(name: str, *divisors: int) -> int:
        if name not in entries:
            raise LoraKitError(f"{metadata.path} has no tensor {name}, so it is not a whole model. Export it again.")
        size, rest = divmod(entries[name].values, math.prod(divisors))
        if rest:
            raise metadata.problem(f"has a tensor {name} that does not fit its width and its {heads} heads")
        return size

    width = quotient(NORM)
    head_size = quotient("model.layers.0.self_attn.q_proj.weight", width, heads)
    return {
        "hidden_size": width,
        "vocab_size": quotient(EMBEDDING, width),
        "intermediate_size": quotient("model.layers.0.mlp.up_proj.weight", width),
        "head_dim": head_size,
        "num_key_value_heads": quotient("model.layers.0.self_attn.k_proj.weight", width, head_size),
        "num_hidden_layers": len({match[1] for name in entries if (match := re.match(r"model\.layers\.(\d+)", name))}),
    }
