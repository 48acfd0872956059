"""Reads the prompts in data files, and answers them."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lora_kit.common import LoraKitError, absolute, check_replaceable, log, progress
from lora_kit.common.ranks import process_count
from lora_kit.data.fitting import message_text
from lora_kit.data.reading import Reader, Row, to_prompt
from lora_kit.data.reading.chats import is_trained
from lora_kit.model import Model
from lora_kit.model.generation import generate_batch
from lora_kit.processes.collectives import agree
from lora_kit.settings import DataSettings, DecodeSettings, ReadSettings, Settings


@dataclass(frozen=True)
class Prompt:
    """A row of data, split before its last answer."""

    where: str
    """Its file and line, for messages."""
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    ids: list[int]
    reference: str | None
    """That answer, if the row has one and does not mark it as wrong."""
    reasoning: str | None = None
    """The reasoning that the row gives apart from that answer."""
    template_options: dict[str, Any] | None = None
    """The row's own."""


class Prompts:
    """The prompts in data files. All are checked at once, then read again on each use, so that none is kept.

    With `DataSettings`, which are for comparing with the answers, a row is left out if training would leave it out.
    """

    def __init__(self, model: Model, sources: Sequence[str], settings: ReadSettings, limit: int | None = None) -> None:
        self._chat, self._max_length, self._limit = model.chat, model.max_length, limit
        self._reader = model.chat.reader(sources, settings.with_defaults(model.backbone.defaults))
        self._as_trained = isinstance(settings, DataSettings)
        self._count = sum(1 for _ in self)
        for notice in self._reader.notices():
            if notice not in self._chat.announced:
                log.warning(notice)
            self._chat.announced.add(notice)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Prompt]:
        return itertools.islice(self._reader.read(self._prompt), self._limit)

    def answers(self, model: Model, settings: DecodeSettings) -> Iterator[tuple[Prompt, str]]:
        """In order, with settings from `model.decoding`. The processes share the work, and each gets every answer."""
        numbered, dims = enumerate(self), model._dims
        # Answers take different numbers of passes, which processes that share sharded weights cannot.
        own, shares = (0, 1) if dims.mode == "fsdp" else (dims.dp_rank, dims.dp_size)
        with progress("Generating", len(self)) as advance:
            while batch := dict(itertools.islice(numbered, settings.batch_size * shares)):
                mine = {number: batch[number].ids for number in list(batch)[own::shares]}
                found = dict(zip(mine, generate_batch(model, mine, settings), strict=True))
                answers = collections.ChainMap(*dims.gather(found))
                for number, prompt in batch.items():
                    yield prompt, model.chat.answer_text(answers[number])
                advance(len(batch))

    def _prompt(self, row: Row) -> Prompt:
        whole = to_prompt(row, self._as_trained)
        last = whole.messages[-1]
        answered = last["role"] == "assistant"
        asked = dataclasses.replace(whole, messages=whole.messages[:-1]) if answered else whole
        ids = self._chat.prompt_ids(asked, self._max_length)
        prompt = Prompt(row.where, asked.messages, asked.tools, ids, None, template_options=asked.template_options)
        if answered and is_trained(last):
            return dataclasses.replace(prompt, reference=message_text(last), reasoning=last.get("reasoning_content"))
        return prompt


def prediction_row(prompt: Prompt, prediction: str) -> dict[str, Any]:
    messages = prompt.messages
    row = {"prompt": messages[0]["content"] if len(messages) == 1 else messages, "prediction": prediction}
    return row if prompt.reference is None else row | {"reference": prompt.reference}


def check_destination(name: str | None, sources: Sequence[str]) -> None:
    """Of the files that exist, only earlier answers are replaced."""
    if name is None:
        return
    if absolute(name) in map(absolute, sources):
        raise LoraKitError(f"{name} exists, and is the data. Name a new file.")
    check_replaceable(name, lambda line: b', "prediction": ' in line, "earlier answers")


def agree_on_inputs(model: Model, sources: Sequence[str], reading: ReadSettings, *others: Settings) -> None:
    """Processes that share the work must have the same model, data and options."""
    if process_count() > 1:
        origin = model.origin()
        options = {name: value for group in (reading, *others) for name, value in group.plain().items()}
        data = Reader(sources, reading).fingerprint()
        agree(options | {"model": origin["base"], "adapter": origin["adapter"], "data": data, "parallel": model._dims})
