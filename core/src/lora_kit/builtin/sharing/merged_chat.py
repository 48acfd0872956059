"""Tells other programs how a merged model is prompted and where its answers end."""

import json
from pathlib import Path
from typing import Any

from lora_kit.commands import read_json, write_json
from lora_kit.model import Model
from lora_kit.sources import edit_tokenizer

GENERATION_CONFIG = "generation_config.json"
_GENERATION_IDS = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")

# What the `plain` and `raw` templates write. The variables that it lacks are set before it.
# llama.cpp's Jinja runs it too, and cannot `map` a filter.
_PLAIN_AND_RAW = "\n" + Path(__file__).with_name("plain_and_raw.jinja").read_text(encoding="utf-8")


def end_ids(model: Model) -> int | list[int]:
    """As `eos_token_id`. The end of a turn comes first, for programs that take only one."""
    ids = [model.chat.turn_end_id, *sorted(model.stop_ids - {model.chat.turn_end_id})]
    return ids if len(ids) > 1 else ids[0]


def chat_template(model: Model) -> str | dict[str, str]:
    """What it was trained with, for a program whose `eos_token` is the end of a turn."""
    tokenizer, chat = model.tokenizer, model.chat
    if chat.template != "auto":
        facts = {"opening": chat.opening, "names_roles": chat.template == "plain", "has_encoder": chat.has_encoder}
        return _assignments(eos_token=tokenizer.eos_token, **facts) + _PLAIN_AND_RAW
    own, first = tokenizer.chat_template, _defaults(model.settings.template_options or {})
    if chat.turn_end_id != chat.end_id and "eos_token" in str(own):
        first += _assignments(eos_token=tokenizer.eos_token)  # it must go on writing what it wrote in training
    if first:
        first += "\n"  # Jinja drops one line feed after a tag, which must not be the template's own
    return {name: first + own[name] for name in own} if isinstance(own, dict) else first + own


def write_chat_settings(folder: Path, model: Model) -> str | None:
    """Edit the files that were copied to the folder. Returns the model's `eos_token`, if they now name another."""
    tokenizer = model.tokenizer
    turn_end = tokenizer.convert_ids_to_tokens(model.chat.turn_end_id)
    replaced = tokenizer.eos_token if turn_end != tokenizer.eos_token else None
    changes: dict[str, Any] = {"eos_token": turn_end, "pad_token": tokenizer.pad_token}
    if (template := chat_template(model)) != tokenizer.chat_template:
        changes["chat_template"] = (
            template if isinstance(template, str) else [{"name": n, "template": t} for n, t in template.items()]
        )
    edit_tokenizer(folder, changes)
    path = folder / GENERATION_CONFIG
    if path.exists() or not model.backbone.is_diffusion:  # which transformers' `generate` cannot run
        given = {key: value for key in _GENERATION_IDS if (value := model.source.config.get(key)) is not None}
        own_settings = read_json(path) if path.exists() else given | {"pad_token_id": tokenizer.pad_token_id}
        write_json(path, own_settings | {"eos_token_id": end_ids(model)})
    return replaced


def _assignments(**values: object) -> str:
    """Jinja that sets variables and writes nothing."""
    return "".join(f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}" for name, value in values.items())


def _defaults(values: dict[str, Any]) -> str:
    """As `_assignments`, for the variables that the template's caller does not set."""
    return "".join(
        f"{{% if {name} is not defined %}}{_assignments(**{name: value})}{{% endif %}}"
        for name, value in values.items()
    )
