"""The decoding engine, through which everything generates."""

from __future__ import annotations

import collections
import functools
import itertools
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from lora_kit.adapters import mixing
from lora_kit.common import LoraKitError
from lora_kit.decoding import AutoregressiveDecoder, Generation, Request
from lora_kit.decoding.scheduler import Job, Scheduler, advance
from lora_kit.keywords import DecodeOptions
from lora_kit.layers.factors import keeping_stacks
from lora_kit.model.decoding_options import check_decoding, decoder_class, resolve_decoding
from lora_kit.model.prompt_ids import prompt_ids
from lora_kit.model.transformers_cache import run_with_transformers
from lora_kit.settings import DecodeSettings, takes

if TYPE_CHECKING:
    from lora_kit.model.model import Model

_LONGEST_ANSWER = 1 << 20


class Engine(Scheduler):
    """Decodes many requests together, each with its own options and adapter. `add` them at any time, and `step`.

    A pass takes at most `token_budget` tokens, and the cache at most 8 times as many, unless one request alone needs
    more. At most `batch_size` requests are in progress. The cache outlives requests, so after changing an adapter's
    weights, make a new engine.

    `step` raises the error of a pass that fails, as for lack of memory. With `isolate_errors` it runs that pass's
    requests again one at a time, and only those that fail alone end, with an `error`.
    """

    def __init__(
        self, model: Model, *, token_budget: int = 4096, batch_size: int = 16, isolate_errors: bool = False
    ) -> None:
        limits = DecodeSettings(token_budget=token_budget, batch_size=batch_size)
        super().__init__(model, limits.token_budget, limits.batch_size, model._head_rows)
        self.model, self._can_mix, self._isolates = model, True, isolate_errors
        self._factors: dict[Any, Any] = {}
        # Not a method: that cycle would keep a dropped engine's keys on the device until the collector ran.
        self._is_mixable = functools.cache(functools.partial(_is_mixable, model))

    def __repr__(self) -> str:
        return f"<Engine with {len(self)} requests, on {self.model}>"

    @takes(DecodeSettings)
    def add(
        self,
        prompt: str | Sequence[Mapping[str, Any]] | ArrayLike,
        settings: DecodeSettings | None = None,
        *,
        adapter: str | EllipsisType | None = ...,
        stream: Sequence[int] = (0,),
        canvas: ArrayLike | None = None,
        **options: Unpack[DecodeOptions],
    ) -> Generation:
        """Queue one answer to a string, a chat or token ids. A request that cannot be served is refused here.

        It takes `options` as `generate` does, or `settings` from `model.decoding`. `adapter` is a name, None for the
        base, or by default the active one. Its random numbers depend only on its seed and `stream`.
        To fill gaps, give as `canvas` the ids that follow the prompt, with the mask token in the gaps.
        """
        name, settings = self._resolve(adapter, settings, options)
        chat, request = self.model.chat, self._request(prompt, settings, stream, canvas)
        if canvas is not None:
            return self._queue(name, request, chat.vocabulary.decode)
        prompt_end = request.prompt[-32:].tolist()
        made = self._queue(name, request, lambda ids: chat.answer_text(ids, prompt_end))
        made._to_settled_text = lambda ids: chat.answer_text(ids, prompt_end, False)
        return made

    @takes(DecodeSettings)
    def complete(
        self,
        prompt: ArrayLike,
        settings: DecodeSettings | None = None,
        *,
        adapter: str | EllipsisType | None = ...,
        stream: Sequence[int] = (0,),
        suffix: Sequence[int] | None = None,
        **options: Unpack[DecodeOptions],
    ) -> Generation:
        """As `add`, for token ids that are a text to continue. The answer's `text` keeps any leading space.

        Before the ids of a `suffix`, it fills a gap of exactly `max_new_tokens`, and `text` is that gap's alone.
        """
        name, settings = self._resolve(adapter, settings, options)
        chat, mask_id, gap = self.model.chat, self.model.mask_id, settings.max_new_tokens
        if suffix is not None and (mask_id is None or gap > _LONGEST_ANSWER):
            raise LoraKitError(f"A suffix needs a masked-diffusion backbone, and a gap within {_LONGEST_ANSWER:,}.")
        canvas = None if suffix is None else [mask_id] * gap + list(suffix)
        to_text = chat.answer_text if chat.has_encoder else chat.continued_text
        return self._queue(name, self._request(prompt, settings, stream, canvas), lambda ids: to_text(ids[:gap]))

    def _resolve(
        self, adapter: str | EllipsisType | None, settings: DecodeSettings | None, options: Mapping[str, Any]
    ) -> tuple[str | None, DecodeSettings]:
        model = self.model
        name = model.active_adapter if adapter is ... else None if adapter is None else model._adapters.named(adapter)
        if (settings and options) or options.keys() & {"samples", "batch_size", "token_budget"}:
            raise LoraKitError(
                "`add` takes settings or options, for one answer. Batch size and budget are the engine's."
            )
        settings = settings or resolve_decoding(model, name, options)
        check_decoding(model, name, settings)
        return name, settings

    def _queue(self, name: str | None, request: Request, to_text: Callable[[Sequence[int]], str]) -> Generation:
        model, decoder = self.model, request.settings.decoder
        kind = decoder_class(model, decoder)
        if request.canvas is not None and not kind.fills_gaps:
            raise LoraKitError(f"The decoder '{decoder}' cannot fill gaps. Use a masked-diffusion backbone.")
        generation = Generation(kind(model, request), name, to_text)
        if not len(self):
            self._factors.clear()
        self._waiting.append(Job(generation, maker=(kind, model.notes[name])))
        return generation

    def _in_order(self, prompts: Iterable[tuple[int, Any]], settings: DecodeSettings) -> Iterator[Generation]:
        """The finished `samples` of each numbered prompt. Prompts are read as there is room, and an error is raised."""
        requests = ((prompt, (number, n)) for number, prompt in prompts for n in range(settings.samples))
        pending: collections.deque[Generation] = collections.deque()
        while True:
            for prompt, stream in itertools.islice(requests, max(0, self._batch_size - len(self))):
                pending.append(self.add(prompt, settings, stream=stream))
            if not pending:
                return
            for error in filter(None, (update.generation.error for update in self.step())):
                raise error
            while pending and pending[0].finish_reason:
                yield pending.popleft()

    def _request(self, prompt: Any, settings: DecodeSettings, stream: Sequence[int], canvas: Any) -> Request:
        model = self.model
        ids = prompt_ids(model, prompt) if canvas is None or len(prompt) else np.empty(0, dtype=np.int64)
        start = model.source.config["decoder_start_token_id"] if model.chat.has_encoder else None
        room = (model.max_length or 1 << 62) - (0 if model.chat.has_encoder else len(ids))
        if room < 1:
            raise LoraKitError(f"A prompt of {len(ids):,} tokens leaves this model no room to answer. Shorten it.")
        if canvas is not None:
            canvas = model._checked_ids(np.concatenate([ids, canvas]))[len(ids) :]
            if model.mask_id not in canvas:
                raise LoraKitError("There is no gap to fill. Give a masked-diffusion backbone a text that has one.")
        length = min(settings.max_new_tokens, room) if canvas is None else len(canvas)
        if length > _LONGEST_ANSWER:
            raise LoraKitError(f"--max-new-tokens is over the limit of {_LONGEST_ANSWER:,}. Lower it.")
        rng = np.random.default_rng([settings.seed, *stream])
        barred = frozenset(() if canvas is None else model.chat.vocabulary.control_ids)
        return Request(
            prompt=ids, length=length, settings=settings, rng=rng, canvas=canvas, decoder_start=start, barred=barred
        )

    def _pass_kind(self, job: Job) -> Hashable:
        adapter = job.generation.adapter
        if self.model.notes.get(adapter) is not job.maker[1]:  # type: ignore[index]
            raise LoraKitError(f"The adapter '{adapter}' was removed while this request used it.")
        if self._needs_transformers(job):
            return adapter, "to the end", job.generation.decoder.request.length
        is_packed = bool(job.region) or self.model._mask_format == "packed"
        can_mix = self._can_mix and is_packed and self._is_mixable(adapter, self.model.notes[adapter])
        return super()._pass_kind(job), can_mix or (adapter,)

    def _cost(self, jobs: Sequence[Job]) -> int:
        if jobs[0].region or self.model._mask_format == "packed":
            return super()._cost(jobs)
        return max(len(each) for job in jobs for each in job.segments) * sum(len(job.segments) for job in jobs)

    def _run_pass(self, jobs: list[Job]) -> None:
        if not self._isolates:
            return self._run(jobs)
        before = [(job.segments, job.generation.decoder.request.rng.bit_generator.state) for job in jobs]
        try:
            return self._run(jobs)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # which hold the pass's tensors
            if len(jobs) == 1:
                return jobs[0].generation._fail(error)
        for job, (segments, state) in zip(jobs, before, strict=True):
            made, request = job.generation, job.generation.decoder.request
            if self._needs_transformers(job):  # its keys were lost, and none of its tokens has been reported
                made.decoder, made.passes, job.segments = AutoregressiveDecoder(self.model, request), 0, segments
            if job.segments and not made.finish_reason:  # it did not get its result
                request.rng.bit_generator.state = state
                self._run_pass([job])

    def _run(self, jobs: list[Job]) -> None:
        model, groups = self.model, collections.defaultdict(list)
        for job in jobs:
            groups[job.generation.adapter].append(job)
        with model.using_adapter(next(iter(groups)), dropout=False), keeping_stacks(self._factors):
            if self._needs_transformers(jobs[0]):
                return run_with_transformers(model, jobs)
            if len(groups) == 1:
                return super()._run(jobs)
            try:
                return self._run_mixed(groups)
            except mixing.CannotMixError:  # the same result, in a pass for each adapter
                self._can_mix = False
        for own in groups.values():
            self._run(own)

    def _run_mixed(self, groups: Mapping[str | None, list[Job]]) -> None:
        model, jobs = self.model, list(itertools.chain(*groups.values()))
        shares = [
            mixing.Share(name, sum(j.tokens for j in own), sum(j.rows for j in own)) for name, own in groups.items()
        ]
        with mixing.mixing(shares):
            states = model.states([segment for job in jobs for segment in job.segments], self._cache_for(jobs))
        if not any(name and model._sites.head in model._adapters.layouts[name].modules for name in groups):
            return advance(self._choose(jobs, states))
        choices: dict[Job, Any] = {}
        for name, own in zip(groups, states.split([share.rows for share in shares]), strict=True):
            with model.using_adapter(name):
                choices |= self._choose(groups[name], own)
        advance(choices)

    def _needs_transformers(self, job: Job) -> bool:
        is_plain = type(job.generation.decoder) is AutoregressiveDecoder and not job.region
        return is_plain and hasattr(self.model.module, "generate")


def _is_mixable(model: Model, adapter: str | None, _notes: object) -> bool:
    """`_notes` tells an adapter from a later one of the same name."""
    return adapter is None or mixing.is_mixable(model._adapters.layouts[adapter], model._sites)


def generate_all(model: Model, prompts: Iterable[ArrayLike], settings: DecodeSettings) -> Iterator[Generation]:
    engine = Engine(model, token_budget=settings.token_budget, batch_size=settings.batch_size)
    return engine._in_order(enumerate(prompts), settings)
