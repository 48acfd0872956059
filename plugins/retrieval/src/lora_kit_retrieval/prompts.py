"""The token ids around a text, from our defaults, a YAML prompt file or a trained retriever."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_kit import LoraKitError, Model
from lora_kit.commands import read_json, read_yaml
from lora_kit_retrieval.settings import EncoderSettings

RETRIEVER_CONFIG = "retriever_config.json"
_KEYS = ("system", "user_prefix", "user_suffix", "assistant_prefix")
_COUNTS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_TEXT = "\ufdefTEXT\ufdef"


def complete(model: Model, settings: EncoderSettings) -> EncoderSettings:
    """The settings with the adapter's own as defaults, and each prompt as token ids."""
    for info in (model.adapter_info[each] for each in (model.active_adapter, None)):  # one may be merged into the base
        if "passage_masks" in info.training:
            settings = settings.with_defaults(info.training)
        elif info.folder and (info.folder / RETRIEVER_CONFIG).exists():
            settings = settings.with_defaults(_released_settings(info.folder / RETRIEVER_CONFIG, model))
    return settings.replace(
        query_prompt=_prompt_ids(model, settings.query_prompt or _default("query"), settings.query_masks),
        passage_prompt=_prompt_ids(model, settings.passage_prompt or _default("passage"), settings.passage_masks),
    )


def _default(kind: str) -> dict[str, str]:
    return {
        "user_prefix": f'Here is a {kind}: "',
        "user_suffix": '". Give a few lowercase words that say what it is about.',
        "assistant_prefix": 'Words: "',
    }


def _released_settings(path: Path, model: Model) -> dict[str, Any]:
    config = read_json(path)
    supported = {"num_denoise_steps": 1, "use_k_adapter": False, "use_k_pre_encoder": False, "use_eos": False}
    for key, value in (supported | {"normalize": True, "n_tail": 3}).items():
        if config.get(key, value) != value:
            raise LoraKitError(
                f"{path} has {key}={config[key]!r}. The multi-step, learned-K and other variants are not implemented. "
                "Use a checkpoint that fills a fixed number of masks in one step."
            )
    if config.get("mask_token_id", model.mask_id) != model.mask_id:
        raise LoraKitError(f"{path} has another mask token than {model.source.name}. Load it on its own base.")
    try:
        found = {"max_length": config["max_length"]}
        for side in ("query", "passage"):
            found[f"{side}_masks"] = config.get(f"n_gen_{side[0]}_tokens") or config["n_gen_tokens"]
            found[f"{side}_prompt"] = {f"{end}_ids": config[f"{side}_{end}_ids"] for end in ("prefix", "suffix")}
    except KeyError as error:
        raise LoraKitError(f"{path} lacks {error}. Download the checkpoint again.") from None
    return found


def _prompt_ids(model: Model, prompt: str | Mapping[str, Any], masks: int) -> Mapping[str, Any]:
    if isinstance(prompt, Mapping) and prompt.keys() == {"prefix_ids", "suffix_ids"}:
        return prompt
    parts = {key: _for_count(text, masks) for key, text in _read(prompt).items()}
    system = [{"role": "system", "content": parts["system"]}] if parts["system"] else []
    user = {"role": "user", "content": parts["user_prefix"] + _TEXT + parts["user_suffix"]}
    before, _, after = model.chat.render([*system, user], None, "The retrieval prompt", ready=True).partition(_TEXT)
    after += " " * (model.chat.template == "plain") + parts["assistant_prefix"]
    return {"prefix_ids": model.chat.vocabulary.encode(before), "suffix_ids": model.chat.vocabulary.encode(after)}


def _read(prompt: str | Mapping[str, Any]) -> dict[str, str]:
    parts = read_yaml(prompt) if isinstance(prompt, str) else prompt
    if not isinstance(parts, Mapping) or parts.keys() - set(_KEYS):
        raise LoraKitError(f"The prompt {prompt} should have only the keys {', '.join(_KEYS)}. Fix it.")
    return {key: str(parts.get(key) or "") for key in _KEYS}


def _for_count(text: str, masks: int) -> str:
    """In DiffRetriever's prompt files, a number of words stands for the number of masks."""
    if masks == 1:
        return text
    count = _COUNTS[masks - 1] if masks <= len(_COUNTS) else masks
    return re.sub(rf"\b({'|'.join(_COUNTS)})\s+words?\b", f"{count} words", text).replace("word is", "words are")
