"""The options of each function, for editors and type checkers. `make docs` writes this file."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch


class ExportOptions(TypedDict, total=False):
    backbone: str | None
    """Backbone to use in place of the detected one."""
    adapter: str | None
    """Adapter folder or Hub id to load on the model."""
    no_adapter: bool | None
    """Leave off the adapter that MODEL's folder holds."""
    allow_different_base: bool | None
    """Accept an adapter trained on another base of this shape."""
    revision: str | None
    """Hub branch, tag or commit."""
    model_config: str | None
    """A config.json whose values add to the model's own, and overrule them."""
    tokenizer: str | None
    """Folder, Hub id or tokenizer.json to use in place of the model's own tokenizer."""
    dtype: str | torch.dtype | None
    """Precision of the matrices: fp32, fp16, bf16, or auto for the checkpoint's own. Default: auto."""
    device: str | int | torch.device | None
    """cuda, cuda:1, mps, cpu, or auto. Default: auto."""
    quantize: Literal["q8_0"] | None
    """Write the matrices in 8.5 bits a value. llama-quantize makes the smaller types. One of: q8_0."""
    mask_token: str | None
    """Token to use as the mask, for a checkpoint that has none."""
    add_tokens: str | Sequence[str] | None
    """Tokens to add to the vocabulary. A new adapter trains their rows, and keeps them."""
    block_size: int | None
    """Block size of a backbone that has blocks."""
    full_attention: bool | None
    """Let a backbone that has blocks see every token."""
    template: Literal["auto", "plain", "raw"] | None
    """auto: the tokenizer's chat template. plain: 'User:' and 'Assistant:'. raw: the text alone. One of: auto,
    plain, raw. Default: auto.
    """
    template_options: str | Mapping[str, Any] | None
    """Variables for the chat template, such as enable_thinking=false, or a JSON object."""
    processor_options: str | Mapping[str, Any] | None
    """Settings for the image processor, such as do_image_splitting=false."""
    parse_control_tokens: bool | None
    """Take control tokens that are typed in text as those tokens, not as text."""
    legacy_reading: bool | None
    """Read data as lora-kit 0.1.0 did, to resume a run that it began."""
    trust_remote_code: bool | None
    """Let transformers run code that comes with the checkpoint."""
