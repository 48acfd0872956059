"""Rebuilds a tokenizer. The file keeps the vocabulary and the merges, but not how text is cut up before them."""

import json
import re
from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from lora_kit import LoraKitError
from lora_kit_apr.config import Metadata

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_STYLES = {"qwen2": "qwen2", "llama-bpe": "llama3", "llama3": "llama3", "smollm": "digits", "gpt-2": "gpt2"}
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] + '\\n' + message['content'] }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
_CONTROL, _USER_DEFINED = 3, 4  # GGUF's token types
_ADDED = re.compile(r"<(?!0x..>)[^<>\s]+>")
_ADDED_AS_TEXT = re.compile(r"</?(tool_call|tool_response|think)>")


def settings(metadata: Metadata) -> dict[str, Any]:
    """As in tokenizer_config.json."""
    vocabulary, named = _strings(metadata, "tokenizer.vocabulary"), metadata.get("special_tokens")
    found: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for role, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding"), ("unk", "unknown")):
        number = metadata.token_id(f"{role}_token_id", f"tokenizer.{key}_token_id")
        token = named.get(f"{role}_token") if isinstance(named, dict) else None
        if number is not None and number < len(vocabulary):
            found[f"{role}_token"] = vocabulary[number]
        elif isinstance(token, str) and (token in vocabulary or not vocabulary):
            found[f"{role}_token"] = token
    template = metadata.get("chat_template", "tokenizer.chat_template")
    if isinstance(template, str) or str(metadata.get("chat_format")).lower() == "chatml":
        found["chat_template"] = template if isinstance(template, str) else _CHATML
    return found


def embedded(metadata: Metadata, model_type: str) -> dict[str, Any] | None:
    """As in tokenizer.json, or None if the file lacks the vocabulary or the merges."""
    tokens, lines = _strings(metadata, "tokenizer.vocabulary"), _strings(metadata, "tokenizer.merges")
    needs_merges = any(len(token) > 1 and not _ADDED.fullmatch(token) for token in tokens)
    if not tokens or (needs_merges and not lines):
        return None
    vocabulary = dict(reversed([(token, id) for id, token in enumerate(tokens) if token]))  # padding repeats a token
    merges = [tuple(line.split(" ")) for line in lines]
    if any(len(pair) != 2 or not all(part in vocabulary for part in (*pair, "".join(pair))) for pair in merges):
        raise LoraKitError(f"The merges in {metadata.path} do not fit its vocabulary. Give --tokenizer.")
    style = _style(metadata, model_type, vocabulary)
    tokenizer = _pipeline(style, vocabulary, merges)
    tokenizer.add_tokens(_added_tokens(metadata, vocabulary, merges))
    start, adds_start = settings(metadata).get("bos_token"), metadata.get("tokenizer.add_bos_token")
    if start and (style in ("llama3", "sentencepiece") if adds_start is None else adds_start):
        special = [(start, vocabulary[start])]
        tokenizer.post_processor = processors.TemplateProcessing(single=[start, "$A"], special_tokens=special)
    return json.loads(tokenizer.to_str())


def _strings(metadata: Metadata, key: str) -> list[str]:
    values = metadata.get(key) or []
    try:
        if isinstance(values, list):
            "".join(values).encode()
            return values
    except (TypeError, UnicodeError):
        pass
    raise LoraKitError(f"In {metadata.path}, {key} is not a list of texts. Export the file again.")


def _style(metadata: Metadata, model_type: str, vocabulary: dict[str, int]) -> str:
    if "<0x0A>" in vocabulary:
        return "sentencepiece"
    if (named := str(metadata.get("tokenizer.pre_type") or "default")) != "default":
        if named not in _STYLES:
            raise LoraKitError(
                f"{metadata.path} needs the pre-tokenizer {named!r:.40}, which is unknown. Give --tokenizer."
            )
        return _STYLES[named]
    if model_type == "qwen2":
        return "qwen2"
    if "<|begin_of_text|>" in vocabulary:
        return "llama3"
    # A vocabulary with no number of two digits was made by a tokenizer that splits them, as SmolLM's does.
    return "gpt2" if any(re.fullmatch(r"[0-9]{2}", token) for token in vocabulary) else "digits"


def _pipeline(style: str, vocabulary: dict[str, int], merges: list[Any]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=style == "llama3"))
    if style in ("qwen2", "sentencepiece"):
        known = (transformers.Qwen2Tokenizer if style == "qwen2" else transformers.LlamaTokenizer)().backend_tokenizer
        tokenizer.normalizer, tokenizer.pre_tokenizer = known.normalizer, known.pre_tokenizer
        tokenizer.decoder, tokenizer.model.byte_fallback = known.decoder, style == "sentencepiece"
        return tokenizer
    first: dict[str, list[Any]] = {
        "llama3": [pre_tokenizers.Split(Regex(_LLAMA3_WORDS), "isolated")],
        "digits": [pre_tokenizers.Digits(individual_digits=True)],
    }
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style != "llama3")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first.get(style, ()), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _added_tokens(metadata: Metadata, vocabulary: dict[str, int], merges: list[Any]) -> list[AddedToken]:
    """Without GGUF's token types, they are the bracketed tokens that no merge makes."""
    types, made = metadata.get("tokenizer.token_type"), {"".join(pair) for pair in merges}
    added = []
    for token, id in sorted(vocabulary.items(), key=lambda item: item[1]):
        if isinstance(types, list) and id < len(types):
            kind = types[id]
        else:
            is_added = token not in made and _ADDED.fullmatch(token)
            kind = is_added and (_USER_DEFINED if _ADDED_AS_TEXT.fullmatch(token) else _CONTROL)
        if kind in (_CONTROL, _USER_DEFINED):
            added.append(AddedToken(token, special=kind == _CONTROL, normalized=False))
    return added
