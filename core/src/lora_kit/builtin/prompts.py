"""Reads the prompts in data files, and answers them."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from lora_kit.commands import Data, DataSettings, DecodeSettings, ReadSettings, Row, data_sources, progress
from lora_kit.decoding import generate_in_order
from lora_kit.model import Model, Prompt
from lora_kit.processes import gather, process_count, rank

_GATHER_EVERY = 4  # at which processes wait for one another, to exchange their answers


class _Answer(NamedTuple):
    text: str
    ids: list[int]
    passes: int
    finish_reason: str | None
    """`end` for an end token, `stop` for a stop string, or `length` if it was cut off."""


class Answer(_Answer):
    """A finished answer."""

    probabilities: dict[str, float] | None = None  # outside the tuple, which programs unpack into four
    """Of each answer that it could have given, where those are listed."""
    closed_early = False
    """Whether a constraint may have closed it for lack of room."""


def answer_all(
    model: Model, prompts: Iterable[tuple[int, Any]], settings: DecodeSettings, watch: Any = None
) -> Iterator[Answer]:
    """The samples of each numbered prompt, in order, in every process. `watch` is as in `generate_in_order`."""
    group = (model.settings.tp_size or process_count()) if model.settings.parallel == "tp" else 1
    replicas, own = process_count() // group, rank() // group

    def answers(some: Iterable[tuple[int, Any]]) -> Iterator[Answer]:
        for made in generate_in_order(model, some, settings, watch=watch):
            answer = Answer(made.text, made.ids, made.passes, made.finish_reason)
            answer.probabilities, answer.closed_early = made.probabilities, made.closed_early
            yield answer

    # Answers take different numbers of passes, which processes that share sharded weights cannot.
    if replicas == 1 or model.settings.parallel == "fsdp":
        yield from answers(prompts)
        return
    rest = iter(prompts)
    while some := list(itertools.islice(rest, settings.batch_size * replicas * _GATHER_EVERY)):
        shares = list(map(collections.deque, gather(list(answers(some[own::replicas])))[::group]))
        yield from (shares[at % replicas].popleft() for at in range(len(some)) for _ in range(settings.samples))


class Prompts:
    """The prompts in data files. All are checked at once, then read again on each use, so that none is kept.

    With `DataSettings`, which are for comparing with the answers, a row is left out if training would leave it out.
    `check` may refuse a prompt with a `RowError`. With `continues`, a `prompt` column that ends in an assistant turn
    is always continued, as in TRL; otherwise only beside a reference.
    """

    def __init__(
        self,
        model: Model,
        sources: Data,
        settings: ReadSettings,
        limit: int | None = None,
        *,
        system: str | None = None,
        check: Callable[[Prompt], object] = lambda _: None,
        continues: bool = False,
    ) -> None:
        self._chat, self._max_length, self._limit, self._check = model.chat, model.max_length, limit, check
        self._rules: dict[str, Any] = {
            "system": system,
            "as_trained": isinstance(settings, DataSettings),
            "continues": continues,
        }
        self._reader = model.chat.reader(data_sources(sources), settings.with_defaults(model.backbone.defaults))
        self._count = sum(1 for _ in self)
        for notice in self._reader.notices():
            model.chat.warn_once(notice)

    def __repr__(self) -> str:
        return f"<Prompts: {len(self):,} from {self._reader}>"

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Prompt]:
        return itertools.islice(self._reader.read(self._prompt), self._limit)

    def answers(
        self, model: Model, settings: DecodeSettings, skip: int = 0, watch: Any = None
    ) -> Iterator[tuple[Prompt, Answer]]:
        """Each sample in order, with settings from `model.decoding`, but for the first `skip` prompts.

        The processes share the work, and each gets every answer.
        """
        asked, answered = itertools.tee(itertools.islice(enumerate(self), skip, None))
        answers = answer_all(model, ((number, prompt.ids) for number, prompt in asked), settings, watch)
        with progress("Generating", len(self) - skip) as advance:
            for _, prompt in answered:
                yield from ((prompt, answer) for answer in itertools.islice(answers, settings.samples))
                advance(1)

    def _prompt(self, row: Row) -> Prompt:
        self._check(prompt := self._chat.read_prompt(row, self._max_length, **self._rules))
        return prompt
