"""Loads a model through transformers, strictly."""

import copy
import functools
from typing import Any

import accelerate
import torch
import transformers
from torch import nn

from lora_kit import LoraKitError
from lora_kit.layers import NF4Linear, NF4Weight, check_tensor_problems
from lora_kit.plugin import Backbone, Fillable, Loaded, LoadRequest
from lora_kit.sources import load_tokenizer
from lora_kit_transformers.head import check_model, logit_adjustment
from lora_kit_transformers.kinds import AUTO_CLASSES
from lora_kit_transformers.llama_pass import packed_states
from lora_kit_transformers.packing import attention_of, can_pack, packed_attention

_IMPLEMENTATIONS = {"auto": None, "sdpa": "sdpa", **{f"flash{n}": f"flash_attention_{n}" for n in (2, 3, 4)}}
# Heads for other tasks, and constants that old versions of transformers saved.
_HARMLESS_SURPLUS = ("pooler.", "seq_relationship.", "position_ids", ".attn.bias", "masked_bias", "inv_freq")


def load_model(backbone: Backbone, request: LoadRequest) -> Loaded:
    source = request.source
    if source.config.get("model_type") not in transformers.CONFIG_MAPPING and not request.trust_remote_code:
        raise LoraKitError(
            f"No installed plugin claims {source.name} (model_type '{source.config.get('model_type')}'), and "
            "transformers has no code for it. Install its plugin or, to run the checkpoint's own code, pass "
            "--trust-remote-code."
        )
    if request.attention not in _IMPLEMENTATIONS:
        raise LoraKitError(
            f"{backbone.name} has no --attention {request.attention}. Use {', '.join(_IMPLEMENTATIONS)}."
        )
    if source.config.get("quantization_config"):
        raise LoraKitError(
            f"{source.name} is stored quantised. Use the full-precision checkpoint, with --quantize nf4."
        )
    tokenizer = load_tokenizer(source)
    try:
        module = _build(getattr(transformers, AUTO_CLASSES[backbone.name]), request)
    except (LoraKitError, MemoryError, RuntimeError):
        raise
    except Exception as error:  # a wrong config value can raise anything
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise LoraKitError(
            f"transformers cannot load {source.name} as {backbone.name}: {reason}. "
            "Check its config, --backbone and --attention."
        ) from error
    adjust = logit_adjustment(module)
    check = functools.partial(check_model, module.eval(), backbone, adjust, source.name)
    if request.device.type != "meta":
        check()
    if backbone.pattern == "encoder-decoder":
        source.config.setdefault("decoder_start_token_id", getattr(module.config, "decoder_start_token_id", None) or 0)
    implementation = attention_of(module.config)
    ignored = module._keys_to_ignore_on_load_unexpected or ()  # noqa: SLF001 - documented for subclasses to set
    limits = getattr(module.config, "max_position_embeddings", None), tokenizer.model_max_length
    return Loaded(
        module=module,
        tokenizer=tokenizer,
        attention=next((ours for ours, theirs in _IMPLEMENTATIONS.items() if theirs == implementation), implementation),
        config_values=module.config.to_dict() | _position_offset(module),
        # RoBERTa's table of positions has two rows that no token can use; its tokenizer knows.
        max_length=limits[1] if limits[0] and 0 < limits[0] - limits[1] <= 2 else limits[0],
        adjust_logits=adjust,
        packed_attention=functools.partial(packed_attention, module.config) if can_pack(module.config) else None,
        packed_states=packed_states(module),
        fillable=Fillable(unused=(*_HARMLESS_SURPLUS, *ignored), check=check),
    )


def _position_offset(module: nn.Module) -> dict[str, int]:
    """RoBERTa and its kin count positions from the pad token's id, which elsewhere does not change the maths."""
    tables = (child for name, child in module.named_modules() if name.endswith("position_embeddings"))
    offset = getattr(next(tables, None), "padding_idx", None)
    return {} if offset is None else {"position_offset": offset}


def _build(auto: Any, request: LoadRequest) -> Any:
    source = request.source
    config = _config(request)
    options: dict[str, Any] = {"dtype": request.dtype, "trust_remote_code": request.trust_remote_code}
    if request.device.type == "meta":
        if request.runs_on:  # core fills the parameters, but only the model can compute its buffers
            with accelerate.init_empty_weights(include_buffers=False):
                module = auto.from_config(config, attn_implementation=_IMPLEMENTATIONS[request.attention], **options)
            module.tie_weights()
        else:
            with torch.device("meta"):
                module = auto.from_config(config, **options)
        if source.is_downloaded or request.runs_on:
            _untie_as_stored(module, request)
        return module
    folder = source.weights_folder()
    with torch.device("meta"):
        skeleton = auto.from_config(copy.deepcopy(config), **options)
    check_tensor_problems(source, (), (), (), module=skeleton)  # transformers would cast integers to floats
    if request.quantize:
        NF4Weight.require()
        if stacked := [
            name for name, parameter in skeleton.named_parameters() if parameter.dim() == 3 and "expert" in name
        ]:
            raise LoraKitError(
                f"transformers would leave the experts ({stacked[0]}) unquantised. Leave out --quantize."
            )
        outside_blocks = [
            n for n, m in skeleton.named_modules() if isinstance(m, nn.Linear) and not any(map(str.isdigit, n))
        ]
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=outside_blocks
        )
    module, report = (auto if folder else type(skeleton)).from_pretrained(  # an auto class insists on a path
        folder,
        state_dict=None if folder else _state_dict(request),
        config=config,
        device_map=_device_map(request),
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_safetensors=bool(folder) or None,
        attn_implementation=_IMPLEMENTATIONS[request.attention],
        **options,
    )
    check_tensor_problems(
        source,
        missing=sorted(report["missing_keys"]),
        surplus=sorted(
            name for name in report["unexpected_keys"] if not any(part in name for part in _HARMLESS_SURPLUS)
        ),
        misshapen=sorted(report["mismatched_keys"]),
    )
    _adopt_quantized_layers(module, request.dtype)
    module.name_or_path = module.config.name_or_path = source.name
    return module


def _config(request: LoadRequest) -> Any:
    source = request.source
    if "auto_map" not in source.config or not request.trust_remote_code:
        return transformers.CONFIG_MAPPING[source.config["model_type"]].from_dict(copy.deepcopy(source.config))
    if source.folder is None:
        raise LoraKitError(f"The config of {source.name} names code, which only a folder can hold. Remove auto_map.")
    own = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=True)
    return own.from_dict(copy.deepcopy(source.config), name_or_path=str(source.folder))


def _state_dict(request: LoadRequest) -> dict[str, torch.Tensor]:
    return {name: request.source.read(name).to(request.dtype) for name in request.source.tensors()}


def _untie_as_stored(module: Any, request: LoadRequest) -> None:
    """As `from_pretrained` does, give the head its own weight if the checkpoint has a different one for it."""
    stored, head = request.source.tensors(), module.get_output_embeddings()
    names = [name for name, p in module.named_parameters(remove_duplicate=False) if p is head.weight and name in stored]
    if len(names) > 1 and not torch.equal(request.source.read(names[0]), request.source.read(names[-1])):
        head.weight = nn.Parameter(torch.empty_like(head.weight))


def _device_map(request: LoadRequest) -> Any:
    devices = request.device_map or (request.device,)
    if not isinstance(devices, tuple):
        return dict(devices)
    if len(set(devices)) == 1:
        return {"": devices[0]}
    if [device.index for device in devices] != list(range(torch.accelerator.device_count())):
        raise LoraKitError(
            "These backbones spread over every visible GPU. Use --device-map auto, with CUDA_VISIBLE_DEVICES."
        )
    return "balanced"


def _adopt_quantized_layers(module: nn.Module, dtype: torch.dtype) -> None:
    """Move bitsandbytes' 4-bit weights into core's layer, whose gradients survive an evaluation pass on any CPU."""
    layer: Any
    for name, layer in list(module.named_modules()):
        if type(layer).__name__ == "Linear4bit":
            weight = NF4Weight((layer.out_features, layer.in_features), dtype, torch.device("meta"))
            weight.packed, weight.scales = layer.weight.data.flatten(), layer.weight.quant_state.absmax
            module.set_submodule(name, NF4Linear(weight, layer.bias))
