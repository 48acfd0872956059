"""Reads rows that need only a prompt, and passes the user's decoding options on."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lora_kit import LoraKitError, Model, Prompt, Prompts
from lora_kit.commands import DataSettings, GenerationSettings, ReadSettings, log
from lora_kit.objectives import Example, content_digest

_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+>")  # of an object such as an image, which differs between processes


class PromptList(list[Prompt]):
    @property
    def fingerprint(self) -> str:
        """For resuming. It leaves out where the rows lie."""
        return content_digest([(np.array(prompt.ids), _ADDRESS.sub(">", repr(prompt.columns))) for prompt in self])


def read_prompts(
    model: Model,
    sources: Sequence[str],
    settings: DataSettings,
    system: str | None,
    canvas: int,
    check: Callable[[Prompt], object],
) -> PromptList:
    """Those that leave room for an answer of `canvas` tokens within --max-length, as --overlong says."""
    if settings.overlong not in ("drop", "error"):
        raise LoraKitError(f"--overlong {settings.overlong} would change the question. Use drop or error.")
    if settings.end_tail != DataSettings().with_defaults(model.backbone.defaults).end_tail:
        log.warning("--end-tail has no effect here: end tokens fill the canvas that an answer was decoded on.")
    reading = ReadSettings.take_from(settings.given())
    limit, kept, dropped = min(settings.max_length, model.max_length or settings.max_length), PromptList(), []
    for prompt in Prompts(model, sources, reading, system=system, check=check, continues=True):
        length = max(len(prompt.ids), canvas) if model.chat.has_encoder else len(prompt.ids) + canvas
        if length <= limit:
            kept.append(prompt)
        else:
            dropped.append(f"{prompt.where} ({len(prompt.ids):,} tokens)")
    if dropped:
        problem = (
            f"{len(dropped):,} prompts leave no room for {canvas:,} new tokens within {limit:,}, first {dropped[0]}."
        )
        advice = "Lower --max-new-tokens, or raise --max-length."
        if settings.overlong == "error" or not kept:
            raise LoraKitError(f"{problem} {advice}")
        log.warning(f"{problem} They are dropped. {advice}")
    return kept


def answered(prompt: Sequence[int], answer: Sequence[int]) -> Example:
    ids = np.array([*prompt, *answer], dtype=np.int64)
    return Example(ids, np.arange(len(ids)) >= len(prompt))


def on_canvas(model: Model, example: Example, canvas: int) -> Example:
    """With end tokens over all that the decoder saw: the whole canvas, or the rest of the answer's last block.

    An answer that was cut off has not ended, so masks that are never scored follow it instead, as they follow any
    answer of a backbone that does not fill its last block.
    """
    start = int(example.answer.argmax())
    stop = start + canvas
    if model.pattern != "full":
        stop = len(example) + (block_origin(model, start) - len(example)) % model.block_size
    is_filled = example.ids[-1] in model.stop_ids and (model.pattern == "full" or model.backbone.fills_last_block)
    room = min(stop, model.max_length or stop) - len(example)
    return example.extended([model.chat.end_id if is_filled else model.mask_id or 0] * room, is_filled)


def block_origin(model: Model, answer_start: int) -> int:
    """The position from which the blocks of attention count."""
    return answer_start * model.backbone.blocks_from_answer


def recorded(generation: GenerationSettings) -> dict[str, Any]:
    """For `Objective.options`. An option that is left out must stay so when the run resumes."""
    return dict.fromkeys(generation.options()) | generation.model_dump(mode="json", exclude_unset=True)


# These change only how fast the answers come.
FREE_OPTIONS = ("generation_batch_size", "generation_token_budget", "drafter", "draft_lookup", "draft_cost")
