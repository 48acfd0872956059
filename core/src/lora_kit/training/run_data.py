"""Reads a run's examples: its sources, the rows that it holds out, and the sources' shares in a mix."""

import bisect
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lora_kit.adapters import TrainedPrompts
from lora_kit.common import LoraKitError, content_digest, digest
from lora_kit.common.logs import about
from lora_kit.data.reading.sources import Data, DataSource, data_sources, side_of
from lora_kit.data.reading.splitting import held_out_numbers
from lora_kit.model import Model
from lora_kit.model.overlap import prompts_in, warn_of_overlap
from lora_kit.objectives import Objective
from lora_kit.settings import ReadSettings, TrainSettings


class Joined(Sequence[Any]):
    """The examples of several sources, end to end."""

    def __init__(self, parts: Sequence[Sequence[Any]]) -> None:
        self.parts, self._starts = parts, [0, *itertools.accumulate(map(len, parts))]
        self.fingerprint = digest([fingerprint_of(part) for part in parts])
        self.longest_answer = max(getattr(part, "longest_answer", 0) for part in parts)
        self.longest = max(getattr(part, "longest", 0) for part in parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(at := range(len(self))[index], range):
            return [self[each] for each in at]
        part = bisect.bisect_right(self._starts, at) - 1
        return self.parts[part][at - self._starts[part]]


@dataclass(frozen=True)
class RunData:
    """What the user gave as `data` and `eval_data`. Each is sources, or else ready examples, or None."""

    sources: dict[str, list[str]]
    ready: dict[str, Sequence[Any]]
    is_mixed: bool  # so the examples of each source of `data` are read alone

    @classmethod
    def of(cls, data: Data, eval_data: Data | None, objective: Objective, settings: TrainSettings) -> "RunData":
        if settings.eval_split and eval_data is not None:
            raise LoraKitError("Give --eval-data or --eval-split, not both.")
        given = {name: value for name, value in (("data", data), ("eval_data", eval_data)) if value is not None}
        ready = {
            name: value for name, value in given.items() if _is_ready(value, objective) and isinstance(value, Sequence)
        }
        sources: dict[str, list[str]] = {"data": [], "eval_data": []} | {
            name: data_sources(value, name) for name, value in given.items() if name not in ready
        }
        if settings.mix and len(settings.mix) != len(sources["data"]):
            raise LoraKitError(
                f"--mix has {len(settings.mix)} weights for {len(sources['data'])} sources. Give one for each --data."
            )
        if settings.eval_split and ready:
            held = held_out_numbers(range(len(every := ready["data"])), settings, "the list")
            ready = {name: [each for at, each in enumerate(every) if (at in held) == side] for name, side in _SIDES}
        elif settings.eval_split:
            sources = {name: side_of(sources["data"], settings, side) for name, side in _SIDES}
        return cls(sources, ready, bool(settings.mix))

    @property
    def is_from_python(self) -> bool:
        return any(DataSource.of(source).rows is not None for own in self.sources.values() for source in own)

    def read(self, name: str, objective: Objective, model: Model, reading: ReadSettings) -> Any:
        """The examples of `data` or `eval_data`, if it was given."""
        if not (sources := self.sources[name]):
            return self.ready.get(name)
        apart = self.is_mixed and name == "data"
        with about(("Training data: " if name == "data" else "Held-out data: ") * bool(self.sources["eval_data"])):
            parts = [objective.read(model, own, reading) for own in ([[s] for s in sources] if apart else [sources])]
        if not all(isinstance(part, Sequence) and len(part) for part in parts):
            raise LoraKitError(f"There are no examples in {', '.join(sources)}. Give other data.")
        if whole := [each.name for each in map(DataSource.of, sources) if each.split and not each.split.is_read]:
            raise LoraKitError(f"--eval-split cannot split {whole[0]}, which is not read as rows. Give --eval-data.")
        return Joined(parts) if apart else parts[0]

    def trained_prompts(
        self, objective: Objective, model: Model, earlier: TrainedPrompts, reading: ReadSettings, is_split: bool
    ) -> TrainedPrompts:
        """Those of `data`. It warns if held-out rows are among them, or among the `earlier` ones."""
        # A program's own `read` may take names that are no rows at all.
        if not (objective.command or type(objective).read is Objective.read):
            return TrainedPrompts(is_complete=False)
        own = prompts_in(model.chat, self.sources["data"], reading)
        advice, trained = "Their figures may be too good. Give other rows as --eval-data.", earlier | own
        is_unknown = is_split and own.is_complete and not earlier.is_complete
        warn_of_overlap(model.chat, self.sources["eval_data"], reading, trained, advice, is_unknown)
        return own


_SIDES = (("data", False), ("eval_data", True))


def fingerprint_of(examples: Sequence[Any]) -> str:
    return getattr(examples, "fingerprint", None) or content_digest(examples)


def _is_ready(data: Any, objective: Objective) -> bool:
    """An objective that names no `example_type` gets whatever is not a name, even dicts."""
    if not isinstance(data, Sequence) or isinstance(data, str):
        return False
    if not data:
        raise LoraKitError("There are no examples. Give data files, rows, or a list of the objective's examples.")
    return isinstance(data[0], objective.example_type) and not isinstance(data[0], str | os.PathLike)
