"""The engine's side of a generation: its next pass, what was chosen for it, and the text that this makes."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lora_kit.adapters.live import History
from lora_kit.batch import Segment
from lora_kit.common import LoraKitError
from lora_kit.decoding.decoder import Decoder, Gaps
from lora_kit.decoding.generation import Generation, Update
from lora_kit.decoding.slots import Region, SlotPool

ToText = Callable[[Sequence[int]], str]


class Job(Generation):
    """`to_settled_text` leaves out what later tokens may still remove."""

    def __init__(
        self, decoder: Decoder, adapter: str | None, history: History, to_text: ToText, to_settled_text: ToText
    ) -> None:
        super().__init__(decoder, adapter, to_text)
        self.history, self._to_settled_text = history, to_settled_text
        self.has_gaps = type(decoder).gaps is not Decoder.gaps
        self.region: Region | None = None
        self.segments: Sequence[Segment] = ()  # of its next pass, once its decoder has said
        self.watched: tuple[Sequence[Gaps], Tensor] | None = None  # of that pass, for the watcher

    @property
    def tokens(self) -> int:
        return sum(map(len, self.segments))

    @property
    def rows(self) -> int:
        return sum(len(segment.rows) for segment in self.segments)

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        """An error in one request's decoder ends that request alone."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def plan_pass(self) -> None:
        if self.segments:
            return
        name, start = type(self.decoder).__name__, self.region.start if self.region else 0
        segments = [dataclasses.replace(each, cache_start=start + each.cache_start) for each in self.decoder.segments()]
        if not any(len(segment.rows) for segment in segments):
            raise LoraKitError(f"{name} asked for a pass with no rows. Its plugin must ask for one.")
        if self.region and any(each.cache_slots.max() >= start + self.decoder.cache_length for each in segments):
            raise LoraKitError(f"{name} runs positions beyond its cache_length. Fix its plugin.")
        self.segments = segments

    def find_slots(self, pool: SlotPool) -> bool:
        """Whether its region has room for the pass that is planned, if need be by growing."""
        if not (region := self.region) or region.size == self.decoder.cache_length:
            return True
        if all(each.cache_slots.max() < region.stop for each in self.segments):
            return True
        start = region.start
        if pool.grow(region):
            moved = region.start - start
            self.segments = [dataclasses.replace(each, cache_start=each.cache_start + moved) for each in self.segments]
        return region.has_grown

    def fail(self, error: Exception) -> None:
        self.finish_reason, self.error = "error", error

    def report(self) -> Update:
        with self.failing():
            return self._catch_up()
        return Update(self, {}, "")

    def _catch_up(self) -> Update:
        decoder, before, shown = self.decoder, self.canvas, len(self.text)
        canvas, final = decoder.progress()
        self.canvas = [int(token) for token in canvas or decoder.answer or ()]
        ids = [int(token) for token in (canvas[:final] if decoder.answer is None else decoder.answer)]
        if not self.finish_reason and (len(ids) > len(self.ids) or decoder.answer is not None):
            self._extend(ids[: decoder.request.length])
        changes = {at: token for at, token in enumerate(self.canvas) if at >= len(before) or before[at] != token}
        return Update(self, changes, self.text[shown:])

    def _extend(self, ids: list[int]) -> None:
        request, stop_ids = self.decoder.request, self.decoder.model.stop_ids
        end = next((at for at, token in enumerate(ids) if token in stop_ids), None) if request.canvas is None else None
        known, self.ids, stops = len(self.ids), ids if end is None else ids[: end + 1], request.settings.stop
        is_whole = end is not None or self.decoder.answer is not None
        text = self._text_of_first(len(self.ids), is_whole)
        if any(stop in text for stop in stops):
            # A token at a time, so that the result is the same however many tokens a pass finishes.
            while not any(stop in (text := self._text_of_first(known, is_whole)) for stop in stops):
                known += 1
            cut = min(text.index(stop) for stop in stops if stop in text)
            self.ids, self.text, self.finish_reason = self.ids[:known], text[:cut], "stop"
        elif is_whole:
            if request.constraint and not request.constraint.finish(self.ids):
                name = type(self.decoder).__name__
                raise LoraKitError(f"{name} chose tokens past the constraint. Fix its plugin, or take another decoder.")
            has_ended = end is not None or bool(request.constraint and request.constraint.completes)
            self.text, self.finish_reason = text, "end" if has_ended else "length"
        else:
            held = max(
                (n for stop in stops for n in range(min(len(stop), len(text) + 1)) if text.endswith(stop[:n])),
                default=0,
            )
            self.text = text[: len(text) - held] if len(text) - held > len(self.text) else self.text

    def _text_of_first(self, count: int, is_whole: bool) -> str:
        """Unless the answer ends there, without half a character at its end."""
        if is_whole and count == len(self.ids):
            return self._to_text(self.ids)
        return self._to_settled_text(self.ids[:count]).rstrip("\ufffd")


def choose(jobs: Sequence[Job], logits: Tensor) -> dict[Job, Any]:
    """Neighbours that only sample, and under the same rules, do so in one call."""
    choices = dict[Job, Any]()
    shared: dict[Job, Any] = {job: None if job.watcher else job.decoder.shared_sampling() for job in jobs}
    for rules, alike in itertools.groupby(jobs, lambda job: (shared[job] or [job])[0]):
        some = list(alike)
        rows = [job.rows for job in some]
        own, logits = logits[: sum(rows)], logits[sum(rows) :]
        if len(some) > 1:
            choices |= zip(some, rules.choose(own, [shared[job][1] for job in some], rows), strict=True)
            continue
        with (job := some[0]).failing():
            choices[job] = job.decoder.choose(own)
            job.watched = (job.decoder.gaps() if job.has_gaps else (), own) if job.watcher else None
    return choices


def advance(choices: dict[Job, Any]) -> None:
    """Update each decoder with what it chose, after one copy from the device. float32 holds any token id exactly."""
    tensors = [part for choice in choices.values() for part in choice]
    flat = torch.cat([part.flatten().float() for part in tensors]).cpu() if tensors else torch.empty(0)
    copies = iter(flat.split([part.numel() for part in tensors]))
    for job, choice in choices.items():
        parts = [next(copies).view(part.shape) for part in choice]
        job.segments, job.passes = (), job.passes + 1
        with job.failing():
            if any(part.isnan().any() for part in parts):
                raise LoraKitError("The model's logits are not finite. Try --dtype bf16 or fp32, or another adapter.")
            arrays = [
                (own if was.is_floating_point() else own.to(was.dtype)).numpy()
                for own, was in zip(parts, choice, strict=True)
            ]
            job.decoder.update(getattr(choice, "_make", tuple)(arrays))
            if job.watcher and job.watched:
                job.watcher(*job.watched)
        job.watched = None
        if job.region:
            job.region.has_run = True
