"""Where a model comes from: its config, its tokenizer and its tensors."""

from lora_kit.sources.hub import small_files
from lora_kit.sources.identity import config_values
from lora_kit.sources.source import Source, TensorInfo
from lora_kit.sources.tokenizer import (
    edit_tokenizer,
    find_tokenizer,
    is_tokenizer_file,
    load_tokenizer,
    tokenizer_as_folder,
)

__all__ = [
    "Source", "TensorInfo", "config_values", "small_files",
    "load_tokenizer", "tokenizer_as_folder", "find_tokenizer", "is_tokenizer_file", "edit_tokenizer",
]  # fmt: skip
