"""Loads a checkpoint's tokenizer without running any code that came with it."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_kit.common import LoraKitError, cached_folder, read_json, write_json
from lora_kit.sources.source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_SETTINGS = "tokenizer_config.json"
_COMPANIONS = (_SETTINGS, "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*")


def load_tokenizer(source: Source, stand_ins: dict[str, str] | None = None) -> PreTrainedTokenizerBase:
    """The source's tokenizer. `stand_ins` maps custom tokenizer classes to the transformers classes that they equal."""
    folder = find_tokenizer(source)
    try:
        tokenizer = _load(source, folder, stand_ins or {})
    except LoraKitError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exception
        raise LoraKitError(f"Cannot load the tokenizer of {source.name}: {error}. Restore its files.") from error
    if tokenizer.eos_token is None:
        by_config = (token for token, id in tokenizer.get_vocab().items() if id == source.config.get("eos_token_id"))
        if (end := tokenizer.sep_token or next(by_config, None)) is None:
            raise LoraKitError(
                f"The tokenizer of {source.name} has no end token. Set eos_token in tokenizer_config.json, or "
                "eos_token_id with --model-config."
            )
        tokenizer.eos_token = end
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def find_tokenizer(source: Source) -> Path:
    """The folder of the tokenizer that the user gave, or else of the source's own."""
    folder = source.given_tokenizer or source.tokenizer_folder()
    if folder and folder.is_file():
        has_settings = folder.name == "tokenizer.json" and folder.with_name(_SETTINGS).exists()
        folder = folder.parent if has_settings else tokenizer_as_folder(read_json(folder), source.tokenizer_settings())
    # Given no vocabulary, transformers builds an empty tokenizer and says nothing.
    if not folder or not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise LoraKitError(
            f"{source.given_tokenizer or source.name} has no tokenizer. Put its tokenizer.json and {_SETTINGS} there, "
            "or give --tokenizer."
        )
    return folder


def tokenizer_as_folder(tokenizer: Mapping[str, Any], settings: Mapping[str, Any]) -> Path:
    """A folder in the cache with these contents of tokenizer.json and tokenizer_config.json."""

    def write(folder: Path) -> None:
        write_json(folder / _SETTINGS, settings)
        write_json(folder / "tokenizer.json", tokenizer)

    return cached_folder("tokenizers", [tokenizer, settings], write)


def copy_tokenizer(source: Source, target: Path) -> None:
    for file in find_tokenizer(source).iterdir():
        if file.is_file() and is_tokenizer_file(file):
            shutil.copyfile(file, target / file.name)


def is_tokenizer_file(path: Path) -> bool:
    return any(map(path.match, (*_VOCABULARIES, *_COMPANIONS)))


def _load(source: Source, folder: Path, stand_ins: dict[str, str]) -> PreTrainedTokenizerBase:
    import transformers
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    settings_file = folder / _SETTINGS
    settings = read_json(settings_file) if settings_file.exists() else {}
    declared = settings.get("tokenizer_class") or TOKENIZER_MAPPING_NAMES.get(source.config.get("model_type")) or ""
    known = getattr(transformers, stand_ins.get(declared, declared), None)
    generic = transformers.PreTrainedTokenizerFast
    if not (folder / "tokenizer.json").exists():
        if known is None:
            raise LoraKitError(f"{source.name} has a custom tokenizer ({declared}). Put a tokenizer.json for it there.")
        return known.from_pretrained(folder)
    # transformers' own classes rebuild the pipeline and can drop steps, such as splitting digits, so tokenizer.json
    # is taken as it is. The class supplies only the special tokens that the files leave unsaid.
    special: dict[str, Any] = {}
    if known not in (None, generic) and "eos_token" not in settings:
        special = known.from_pretrained(folder).special_tokens_map
    return generic.from_pretrained(folder, **special)
