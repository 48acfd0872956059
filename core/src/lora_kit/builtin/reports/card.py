"""The model card of an adapter or a merged model, from its record. It names no local path."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import yaml

from lora_kit.commands import printable
from lora_kit.plugin import find_backbone

Record = dict[str, Any]  # as in its file
CARD, RECORD = "README.md", "lora_kit.json"
HERE = '"."'  # the folder in the card's code, for which `push` puts the repository
_SETTINGS = (
    *("objective", "reward", "trained_steps", "batch_size", "lr", "schedule", "mix", "max_length", "weighting", "beta"),
    *("quantize", "dtype", "seed", "combined", "weights"),
)


def without_paths(value: Any) -> Any:
    """The value, with each absolute path in it cut to its last part."""
    if isinstance(value, Mapping):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    is_path = isinstance(value, str) and (PurePath(value).is_absolute() or value.startswith(f"~{os.sep}"))
    return PurePath(value).name if is_path else value


def card(record: Record, base: Record | None, config: Mapping[str, Any] | None = None, results: str = "") -> str:
    """A merged model has a `config`. `results` is Markdown."""
    backbone, kind = find_backbone(record["backbone"]).backbone, "LoRA adapter" if config is None else "Merged model"
    name, beneath = without_paths(base["source"]) if base else "its base", without_paths(record.get("stacked_on"))
    kind = "Drafter" if beneath else kind
    header: dict[str, Any] = {"library_name": "peft" if config is None and not beneath else "lora-kit"}
    header["tags"] = ["lora", "lora-kit", backbone.name, *["diffusion-language-model"] * backbone.is_diffusion]
    if base and base["revision"]:  # the Hub refuses a card whose base is a local path
        header["base_model"] = base["source"]
    span = code_span(name)
    what = f"A LoRA adapter for {span}" if config is None else f"{span} with a LoRA adapter merged into it"
    parts = [f"# {kind}: {code_span(PurePath(name).name)}", f"{what}, made with lora-kit."]
    if is_full := config is None and record["adapter"] and record["adapter"].get("full"):
        header |= {"library_name": "lora-kit", "tags": header["tags"][1:]}
        parts = [
            f"# Fully tuned weights: {code_span(PurePath(name).name)}",
            f"Every weight of {span}, tuned with lora-kit. `lora-kit merge` makes a checkpoint of them.",
        ]
    if beneath:
        tuned = (
            f" It was trained on top of {code_span(beneath['source'] or 'an adapter')}." if beneath["digest"] else ""
        )
        parts.append(
            "**This adapter is for draft tokens only.** It makes the model decode faster, to the same answers. Loaded "
            f"as an ordinary adapter, as PEFT would with no error, it ruins them.{tuned}"
        )
    if backbone.is_diffusion:
        parts.append(
            "**This is a diffusion language model.** It denoises a whole stretch of tokens in several passes, and does "
            "not write from left to right. Run it with lora-kit, as below."
        )
    if backbone.is_diffusion and not is_full and (config is None or _seems_causal(config, backbone.converts)):
        parts.append(
            "If the base is an ordinary causal model, PEFT loads the adapter with no error and runs it as causal, "
            "which gives wrong answers."
            if config is None
            else "**Warning:** its config is that of the causal model that it was converted from. transformers, vLLM "
            "and others load it with no error and run it as causal, which gives wrong answers."
        )
    parts += ["## Use", _code(record), "## Training", _table(record, base), f"`{RECORD}` has every setting.", results]
    return f"---\n{yaml.safe_dump(header)}---\n\n" + "\n\n".join(filter(None, parts)) + "\n"


def _seems_causal(config: Mapping[str, Any], converts: tuple[str, ...]) -> bool:
    is_named_so = any(str(name).endswith("ForCausalLM") for name in config.get("architectures") or ())
    return config.get("model_type") in converts or (is_named_so and "auto_map" not in config)


def _code(record: Record) -> str:
    if record.get("stacked_on"):
        return f'```sh\nlora-kit generate MODEL --drafter {HERE} --prompt "Hello!"\n```'
    command, call = f"inspect {HERE}", ""
    if record["decoding"]:  # a retriever has none
        command, call = f'generate {HERE} --prompt "Hello!"', '\nprint(model.generate(["Hello!"])[0])'
    return f"```sh\nlora-kit {command}\n```\n\n```python\nimport lora_kit\n\nmodel = lora_kit.load({HERE}){call}\n```"


def _table(record: Record, base: Record | None) -> str:
    training = without_paths(record["training"])
    facts = {"base revision": base and base["revision"], "backbone": record["backbone"], "data": training.get("data")}
    facts |= {"held-out data": training.get("eval_data"), "held-out split": training.get("eval_split")}
    if record["adapter"]:
        modules = record["adapter"]["modules"].values()
        facts |= {
            "rank": sorted({each["rank"] for each in modules}),
            "alpha": sorted({each["alpha"] for each in modules}),
        }
        facts["adapted modules"] = sorted({name.rpartition(".")[2] for name in record["adapter"]["modules"]})
    facts |= {name: training.get(name) for name in _SETTINGS} | record["usage"] | record["decoding"]
    rows = (f"| {_label(name)} | {_cell(value)} |" for name, value in facts.items() if value or type(value) is int)
    return "\n".join(["| | |", "|---|---|", *rows])


def _label(name: str) -> str:
    """A record from elsewhere can have any keys."""
    return name.replace("_", " ") if re.fullmatch(r"[\w -]+", name) else _cell(name)


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return code_span(str(value)).replace("|", "\\|")


def code_span(text: str) -> str:
    """Markdown for a user's text: one line of code, so that none of it is taken for markup."""
    text = printable(" ".join(text.split())) or " "
    fence = "`" * (text.count("`") + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
