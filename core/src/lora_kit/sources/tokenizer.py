"""Loads a checkpoint's tokenizer without running any code that came with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lora_kit.errors import LoraKitError
from lora_kit.files import read_json
from lora_kit.sources.source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")


def load_tokenizer(source: Source, stand_ins: dict[str, str] | None = None) -> PreTrainedTokenizerBase:
    """The source's tokenizer. `stand_ins` maps custom tokenizer classes to the transformers classes that they equal."""
    # Given no vocabulary, transformers builds an empty tokenizer and says nothing.
    if not any(any(source.folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise LoraKitError(f"{source.name} has no tokenizer. Put its tokenizer.json and tokenizer_config.json there.")
    try:
        tokenizer = _load(source, stand_ins or {})
    except LoraKitError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exception
        raise LoraKitError(f"Cannot load the tokenizer of {source.name}: {error}. Restore its files.") from error
    if tokenizer.eos_token is None:
        if tokenizer.sep_token is None:
            raise LoraKitError(
                f"The tokenizer of {source.name} has no end token. Set eos_token in tokenizer_config.json."
            )
        tokenizer.eos_token = tokenizer.sep_token
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _load(source: Source, stand_ins: dict[str, str]) -> PreTrainedTokenizerBase:
    import transformers
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    settings_file = source.folder / "tokenizer_config.json"
    settings = read_json(settings_file) if settings_file.exists() else {}
    declared = settings.get("tokenizer_class") or TOKENIZER_MAPPING_NAMES.get(source.config.get("model_type")) or ""
    known = getattr(transformers, stand_ins.get(declared, declared), None)
    generic = transformers.PreTrainedTokenizerFast
    if not (source.folder / "tokenizer.json").exists():
        if known is None:
            raise LoraKitError(f"{source.name} has a custom tokenizer ({declared}). Put a tokenizer.json for it there.")
        return known.from_pretrained(source.folder)
    # transformers' own classes rebuild the pipeline and can drop steps, such as splitting digits, so tokenizer.json
    # is taken as it is. The class supplies only the special tokens that the files leave unsaid.
    special: dict[str, Any] = {}
    if known not in (None, generic) and "eos_token" not in settings:
        special = known.from_pretrained(source.folder).special_tokens_map
    return generic.from_pretrained(source.folder, **special)
