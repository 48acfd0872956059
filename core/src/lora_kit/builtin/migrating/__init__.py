"""Takes the configs, flags and objects of transformers, TRL, PEFT, open-r1, d1 and dllm."""

from collections.abc import Collection, Mapping
from typing import Any

from lora_kit.plugin import Translation, hookimpl


@hookimpl
def translate(options: Mapping[str, Any], settled: Mapping[str, Any], known: Collection[str]) -> Translation:
    from lora_kit.builtin.migrating.rules import translate

    return translate(options, settled, known)
