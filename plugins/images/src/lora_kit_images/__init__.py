"""Images in prompts. transformers' image processor and vision tower do the seeing, and are never trained."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lora_kit.plugin import hookimpl

if TYPE_CHECKING:
    from lora_kit.readers import Attachments
    from lora_kit.sources import Source


@hookimpl
def attachments(source: Source, tokenizer: Any, options: Mapping[str, Any]) -> Attachments | None:
    if not source.config.get("vision_config"):
        return None
    from lora_kit_images.families import FAMILIES
    from lora_kit_images.seeing import Images

    family = FAMILIES.get(source.config.get("model_type", ""))
    return Images(family, source, options) if family and family.token in tokenizer.get_vocab() else None
