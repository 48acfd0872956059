"""Texts with gaps, as the engine takes them."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lora_kit.commands import LoraKitError, log
from lora_kit.decoding import generate_in_order
from lora_kit.model import Model

_LONGEST_GAP = 1 << 16


def infill(
    model: Model, text: str | Sequence[str | int], prompt: list[int] | None, options: Mapping[str, Any]
) -> list[str]:
    if model.mask_id is None or not model.backbone.uses_mask:
        raise LoraKitError(f"{model.backbone.name} has no mask token for gaps. Use a masked-diffusion backbone.")
    for name in (name for name in ("max_new_tokens", "stop", "end_penalty") if options.get(name)):
        raise LoraKitError(f"--{name.replace('_', '-')} does not apply: each gap has its own length. Leave it out.")
    chat, vocabulary = model.chat, model.chat.vocabulary
    parts, settings = _parts(text, vocabulary.show([model.mask_id])), model.decoding(**options)
    pieces = [vocabulary.encode_text(part) if isinstance(part, str) else [model.mask_id] * part for part in parts]
    before = chat.encode_text("") if prompt is None else prompt
    ids = [token for piece in pieces for token in piece] + [chat.turn_end_id] * (prompt is not None)
    first = ids.index(model.mask_id)
    if (
        model.pattern == "block-causal"
        and (len(before) + first) // model.block_size < (len(before) + len(ids) - 1) // model.block_size
    ):
        log.warning(f"A gap sees no text beyond its own block of {model.block_size}. --full-attention lets it see all.")
    made = generate_in_order(model, [(0, before + ids[:first])], settings, canvas=ids[first:])
    return [_filled(vocabulary.decode, parts, pieces, ids[:first] + each.ids) for each in made]


def _parts(text: str | Sequence[str | int], mask_token: str) -> list[str | int]:
    parts = list(text)
    if isinstance(text, str):
        split = re.split(rf"(<mask:\d+>|{re.escape(mask_token)})", text)
        parts = [part if at % 2 == 0 else 1 if part == mask_token else _length(part) for at, part in enumerate(split)]
        if mistyped := re.search(r"<mask\s*:[^<>]{0,20}>", " ".join(split[::2])):
            raise LoraKitError(f"{mistyped[0]} is not a gap. Write its number of tokens with no space, as in <mask:3>.")
    gaps = [part for part in parts if not isinstance(part, str)]
    if not gaps or not all(type(gap) is int and 0 < gap <= _LONGEST_GAP for gap in gaps):
        raise LoraKitError(
            f"The text needs gaps of 1 to {_LONGEST_GAP:,} tokens. Write <mask:3> for one of three, as in "
            "'It opens on<mask:3>, 1999.'"
        )
    return [part for part in parts if part != ""]


def _length(gap: str) -> int:
    """Of <mask:N>. Nine digits are enough to refuse it, and `int` would fail on thousands."""
    return int(gap[6:-1].lstrip("0")[:9] or 0)


def _filled(decode: Callable[[list[int]], str], parts: list[str | int], pieces: list[list[int]], ids: list[int]) -> str:
    """The user's own text is kept as it was typed, whatever tokenising would make of it."""
    at, texts = 0, []
    for is_text, run in itertools.groupby(zip(parts, pieces, strict=True), lambda pair: isinstance(pair[0], str)):
        own = list(run)
        stop = at + sum(len(piece) for _, piece in own)
        # A gap is decoded after what precedes it, which decides whether it begins with a space.
        texts.append("".join(str(part) for part, _ in own) if is_text else decode(ids[:stop])[len(decode(ids[:at])) :])
        at = stop
    return "".join(texts)
