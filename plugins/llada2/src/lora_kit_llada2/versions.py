"""What in a config marks LLaDA2.2. `--help` imports this, so it imports no torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lora_kit import LoraKitError


class EditTokens(NamedTuple):
    """Their ids, under the config's keys. The makers' decoder has these defaults."""

    delete_token_id: int = 156930
    split_token_id: int = 156931  # which the report calls INSERT


def routes_by_block(config: Mapping[str, Any]) -> bool:
    return config.get("expert_capacity") is not None


def check_version(config: Mapping[str, Any], name: str) -> None:
    """Loaded as an earlier model, it would choose other experts, and write its edits as text."""
    seems_so = any(map(config.get, EditTokens._fields)) or name.lower().startswith("inclusionai/llada2.2")
    if seems_so and not routes_by_block(config):
        raise LoraKitError(
            f"{name} seems to be LLaDA2.2, but its config has no expert_capacity. Give that with --model-config."
        )


def edit_tokens(config: Mapping[str, Any]) -> EditTokens:
    given = {key: config[key] for key in EditTokens._fields if config.get(key) is not None}
    for key in (key for key, value in given.items() if type(value) is not int or value < 0):
        raise LoraKitError(f"The config has {key}={given[key]!r}, which is not a token's id. Fix config.json.")
    if len(set(tokens := EditTokens(**given))) < len(tokens):
        raise LoraKitError(f"The config has {tokens[0]} as both {' and '.join(tokens._fields)}. Fix config.json.")
    return tokens
