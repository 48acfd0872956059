"""Loads a checkpoint's tokenizer without running any code that came with it."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_kit.common import LoraKitError, cached_folder, file_digest, read_json, write_json
from lora_kit.sources.source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS, _TEMPLATES = "special_tokens_map.json", "chat_template.*"
_COMPANIONS = (_SETTINGS, "merges.txt", _SPECIAL_TOKENS, "added_tokens.json", _TEMPLATES)
ADAPTER_CONFIG = "adapter_config.json"


def load_tokenizer(source: Source, stand_ins: dict[str, str] | None = None) -> PreTrainedTokenizerBase:
    """The source's tokenizer. `stand_ins` maps custom tokenizer classes to the transformers classes that they equal."""
    folder = find_tokenizer(source)
    try:
        tokenizer = _load(source, folder, stand_ins or {})
    except LoraKitError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exception
        raise LoraKitError(f"Cannot load the tokenizer of {owner(source)}: {error}. Restore its files.") from error
    if tokenizer.eos_token is None:
        by_config = (token for token, id in tokenizer.get_vocab().items() if id == source.config.get("eos_token_id"))
        if (end := tokenizer.sep_token or next(by_config, None)) is None:
            raise LoraKitError(
                f"The tokenizer of {owner(source)} has no end token. Set eos_token in tokenizer_config.json, or "
                "eos_token_id with --model-config."
            )
        tokenizer.eos_token = end
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def owner(source: Source) -> str:
    """What to blame for a tokenizer."""
    return str(source.given_tokenizer or source.name)


def find_tokenizer(source: Source) -> Path:
    """The folder of the tokenizer that the user gave, or else of the source's own."""
    folder = source.given_tokenizer or source.tokenizer_folder()
    if folder and folder.is_file():
        has_settings = folder.name == "tokenizer.json" and folder.with_name(_SETTINGS).exists()
        folder = folder.parent if has_settings else tokenizer_as_folder(read_json(folder), source.tokenizer_settings())
    elif folder and folder != source.folder and (folder / ADAPTER_CONFIG).exists() and tokenizer_files(folder):
        folder = _completed(folder, source)
    # Given no vocabulary, transformers builds an empty tokenizer and says nothing.
    if not folder or not _has_vocabulary(folder):
        raise LoraKitError(
            f"{owner(source)} has no tokenizer. Put its tokenizer.json and {_SETTINGS} there, or give --tokenizer."
        )
    return folder


def tokenizer_as_folder(tokenizer: Mapping[str, Any], settings: Mapping[str, Any]) -> Path:
    """A folder in the cache with these contents of tokenizer.json and tokenizer_config.json."""

    def write(folder: Path) -> None:
        write_json(folder / _SETTINGS, settings)
        write_json(folder / "tokenizer.json", tokenizer)

    return cached_folder("tokenizers", [tokenizer, settings], write)


def is_tokenizer_file(path: Path) -> bool:
    """By its name."""
    return any(map(path.match, (*_VOCABULARIES, *_COMPANIONS)))


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.is_file() and is_tokenizer_file(file))


def stored_template(folder: Path) -> Any:
    """The chat template in a tokenizer's folder, or None. Named templates come as a list."""
    if (path := folder / "chat_template.jinja").exists():
        try:
            return path.read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise LoraKitError(f"Cannot read {path}: {error}. Save it as UTF-8.") from error
    return _settings(folder).get("chat_template") or _settings(folder, "chat_template.json").get("chat_template")


def edit_tokenizer(folder: Path, changes: Mapping[str, Any]) -> None:
    """Set keys of tokenizer_config.json, and leave no other file that would overrule them."""
    write_json(folder / _SETTINGS, _settings(folder) | dict(changes))
    for file in folder.glob(_TEMPLATES) if "chat_template" in changes else ():
        file.unlink()
    tokens = {key: value for key, value in changes.items() if key.endswith("_token")}
    if tokens and (folder / _SPECIAL_TOKENS).exists():
        with contextlib.suppress(LoraKitError):  # some are published as invalid JSON, and so overrule nothing
            write_json(folder / _SPECIAL_TOKENS, _settings(folder, _SPECIAL_TOKENS) | tokens)


def _settings(folder: Path, name: str = _SETTINGS) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).exists() else {}


def _has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def _completed(saved: Path, source: Source) -> Path:
    """What was saved beside an adapter, with the base's own vocabulary or template if it lacks one."""
    own = None if _has_vocabulary(saved) else source.tokenizer_folder()
    template = stored_template(saved)
    if template and not own:
        return saved
    if not template:
        template = stored_template(source.folder) if source.folder else source.tokenizer_settings().get("chat_template")
    files = {file.name: file for folder in (own, saved) if folder for file in tokenizer_files(folder)}
    settings = (_settings(own) if own else {}) | _settings(saved) | {"chat_template": template}

    def write(folder: Path) -> None:
        for name, file in files.items():
            shutil.copyfile(file, folder / name)
        edit_tokenizer(folder, settings)

    return cached_folder("tokenizers", [{name: file_digest(file) for name, file in files.items()}, settings], write)


def _load(source: Source, folder: Path, stand_ins: dict[str, str]) -> PreTrainedTokenizerBase:
    import transformers
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    settings = _settings(folder)
    declared = settings.get("tokenizer_class") or TOKENIZER_MAPPING_NAMES.get(source.config.get("model_type")) or ""
    known = getattr(transformers, stand_ins.get(declared, declared), None)
    generic = transformers.PreTrainedTokenizerFast
    if not (folder / "tokenizer.json").exists():
        if known is None:
            raise LoraKitError(f"{owner(source)} has a custom tokenizer ({declared}). Put its tokenizer.json there.")
        return known.from_pretrained(folder)
    # transformers' own classes rebuild the pipeline and can drop steps, such as splitting digits, so tokenizer.json
    # is taken as it is. The class supplies only the special tokens that the files leave unsaid.
    special: dict[str, Any] = {}
    if known not in (None, generic) and "eos_token" not in settings:
        special = known.from_pretrained(folder).special_tokens_map
    return generic.from_pretrained(folder, **special)
