"""Generates an answer for each prompt in data files."""

import collections
import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_kit.common.errors import LoraKitError
from lora_kit.common.files import absolute, check_replaceable, text_output
from lora_kit.common.progress import log, progress
from lora_kit.common.ranks import is_leader, process_count
from lora_kit.data.chat import message_text
from lora_kit.data.reading import Conversation, Reader, Row, RowError, to_prompt
from lora_kit.decoding.engine import generate_ids
from lora_kit.model.model import Model
from lora_kit.processes.collectives import agree
from lora_kit.settings import DecodeSettings, ReadSettings, Settings


@dataclass(frozen=True)
class Prompt:
    conversation: Conversation  # without its last answer
    ids: list[int]
    reference: str | None

    def line(self, prediction: str) -> dict[str, Any]:
        messages = self.conversation.messages
        line = {"prompt": messages[0]["content"] if len(messages) == 1 else messages, "prediction": prediction}
        return line if self.reference is None else line | {"reference": self.reference}


class Prompts:
    """The prompts in data files. All are read and checked at once, and none is kept."""

    def __init__(self, model: Model, sources: Sequence[str], settings: ReadSettings, limit: int | None = None) -> None:
        self._chat, self._max_length, self._limit = model.chat, model.max_length, limit
        self._reader = Reader(sources, settings)
        self._count = sum(1 for _ in self)
        for notice in self._reader.notices():
            log.warning(notice)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Prompt]:
        return itertools.islice(self._reader.read(self._question), self._limit)

    def _question(self, row: Row) -> Prompt:
        whole = to_prompt(row)
        answered = whole.messages[-1]["role"] == "assistant"
        asked = Conversation(whole.where, whole.messages[:-1], whole.tools) if answered else whole
        ids = self._chat.prompt_ids(asked)
        if self._max_length and len(ids) >= self._max_length:
            raise RowError(
                f"{row.where}: the prompt has {len(ids):,} tokens, the model takes {self._max_length:,}. Shorten it."
            )
        return Prompt(asked, ids, message_text(whole.messages[-1]) if answered else None)


def answer(
    model: Model, questions: Iterable[Prompt], count: int, settings: DecodeSettings
) -> Iterator[tuple[Prompt, str]]:
    """In the order of the questions. The processes share the work, and each gets every answer."""
    numbered, dims = enumerate(questions), model.dims
    # Answers take different numbers of passes, which processes that share sharded weights cannot.
    own, shares = (0, 1) if dims.mode == "fsdp" else (dims.dp_rank, dims.dp_size)
    with progress("Generating", count) as advance:
        while batch := dict(itertools.islice(numbered, settings.batch_size * shares)):
            places = list(batch)[own::shares]
            prompts = [model.checked_ids(batch[place].ids) for place in places]
            found = dict(zip(places, generate_ids(model, prompts, settings, places) if places else [], strict=True))
            answers = collections.ChainMap(*dims.gather(found))
            for place, question in batch.items():
                yield question, model.chat.answer_text(answers[place])
            advance(len(batch))


@contextlib.contextmanager
def json_lines(path: str | os.PathLike[str] | None) -> Iterator[Callable[[Mapping[str, Any]], object]]:
    """Yield a function that writes a line. The file appears when all are written. With no path, lines are dropped."""
    if path is None or not is_leader():
        yield lambda _: None
        return
    with text_output(path) as file:
        yield lambda line: file.write(json.dumps(line, ensure_ascii=False) + "\n")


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
        agree(options | {"model": origin["base"], "adapter": origin["adapter"], "data": data, "parallel": model.dims})
