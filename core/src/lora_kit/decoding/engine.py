"""The decoding engine, through which everything generates. It runs any mix of decoders in shared passes."""

import collections
import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import EllipsisType
from typing import Any, Unpack

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lora_kit.common import LoraKitError
from lora_kit.decoding.decoder import Request
from lora_kit.decoding.generation import Generation, Update
from lora_kit.decoding.job import Job, ToText, advance, choose
from lora_kit.decoding.options import checked_methods, resolve_decoding
from lora_kit.decoding.passes import Passes
from lora_kit.decoding.requests import LONGEST_ANSWER, make_request
from lora_kit.decoding.sharing import Turns
from lora_kit.decoding.slots import SlotPool
from lora_kit.decoding.transformers_cache import run_with_transformers, wants_next_token
from lora_kit.keywords import DecodeOptions
from lora_kit.layers.lean import CannotMixError, Share
from lora_kit.parts import DecodingModel, ModelParts, parts_of
from lora_kit.settings import DecodeSettings, takes

_SLOTS_PER_TOKEN = 8  # of the budget


class Engine:
    """Decodes many requests together, each with its own options and adapter. `add` them at any time, and `step`.

    A pass takes at most `token_budget` tokens, and the cache at most 8 times as many, unless one request alone needs
    more. At most `batch_size` requests are in progress. The cache outlives requests, so after changing an adapter's
    weights, make a new engine.

    `step` raises the error of a pass that fails, as for lack of memory. With `isolate_errors` it runs that pass's
    requests again one at a time, and only those that fail alone end, with an `error`. A request whose
    decoder wants over `most_tokens` in a pass, or in the cache, is refused or ends with an error. With `first_slots`,
    an answer has only so many in the cache until it needs more, and the cache may then be twice as large.
    """

    def __init__(
        self,
        model: DecodingModel,
        *,
        token_budget: int = 4096,
        batch_size: int = 16,
        isolate_errors: bool = False,
        most_tokens: int | None = None,
        first_slots: int | None = None,
    ) -> None:
        self.model: Any = model
        self._limits, self._isolates = DecodeSettings(token_budget=token_budget, batch_size=batch_size), isolate_errors
        self._pool = SlotPool(_SLOTS_PER_TOKEN * self._limits.token_budget)
        self._waiting: collections.deque[Job] = collections.deque()
        self._running: list[Job] = []  # whichever has waited longest for a pass comes first
        self._passes, self._most_tokens = Passes(self._parts), most_tokens or sys.maxsize
        self._first_slots = first_slots or sys.maxsize
        self._turns = Turns(max(1, self._limits.token_budget // self._limits.batch_size))

    def __len__(self) -> int:
        """How many requests are waiting or running."""
        return sum(not job.finish_reason for job in itertools.chain(self._running, self._waiting))

    def __bool__(self) -> bool:
        return any(not job.finish_reason for job in itertools.chain(self._running, self._waiting))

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
        chat, request = self._parts.tokens.chat, make_request(self._parts, prompt, settings, stream, canvas)
        if canvas is not None:
            return self._queue(name, request, chat.vocabulary.decode)
        end = request.prompt[-32:].tolist()
        return self._queue(
            name, request, lambda ids: chat.answer_text(ids, end), lambda ids: chat.answer_text(ids, end, False)
        )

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
        chat, mask_id, gap = self._parts.tokens.chat, self.model.mask_id, settings.max_new_tokens
        if suffix is not None and (not self.model.backbone.uses_mask or gap > LONGEST_ANSWER):
            raise LoraKitError(
                f"A suffix needs a masked-diffusion backbone, and a gap within {LONGEST_ANSWER:,}.", option="suffix"
            )
        canvas = None if suffix is None else [mask_id] * gap + list(suffix)
        to_text = chat.answer_text if chat.has_encoder else chat.continued_text
        request = replace(make_request(self._parts, prompt, settings, stream, canvas), continues=not chat.has_encoder)
        return self._queue(name, request, lambda ids: to_text(ids[:gap]))

    @torch.no_grad()
    def step(self) -> list[Update]:
        """Run one pass, if there is any request, and report on those that it served."""
        self._retire()
        self._admit()
        if jobs := self._next_pass():
            self._run_pass(jobs)
        served = set(jobs)
        others = [job for job in self._running if job not in served]
        updates = [job.report() for job in (*jobs, *(job for job in others if job.error))]
        self._running = others + jobs
        self._retire()
        return updates

    def run(self) -> Iterator[Update]:
        """Step until no request is left. More can be added meanwhile."""
        while self:
            yield from self.step()

    @property
    def _parts(self) -> ModelParts:
        return parts_of(self.model)

    def _resolve(
        self, adapter: str | EllipsisType | None, settings: DecodeSettings | None, options: Mapping[str, Any]
    ) -> tuple[str | None, DecodeSettings]:
        adapters = self._parts.adapters
        name = adapters.active if adapter is ... else None if adapter is None else adapters.ordinary(adapter)
        if (settings and options) or options.keys() & {"samples", "batch_size", "token_budget"}:
            raise LoraKitError(
                "`add` takes settings or options, for one answer. Batch size and budget are the engine's."
            )
        return name, settings or resolve_decoding(self._parts, name, options)

    def _queue(self, name: str | None, request: Request, to_text: ToText, to_settled: ToText | None = None) -> Job:
        with self._parts.adapters.using(name):
            kind, constraint = checked_methods(self.model, name, request.settings)
            if request.canvas is not None and not kind.fills_gaps:
                problem = f"The decoder '{request.settings.decoder}' cannot fill gaps. Use a masked-diffusion backbone."
                raise LoraKitError(problem, option="decoder")
            decoder = constraint(self.model, request).decoder(kind) if constraint else kind(self.model, request)
            job = Job(decoder, name, self._parts.adapters.histories[name], to_text, to_settled or to_text)
        self._check_size(decoder.cache_length)
        if not self:
            self._passes.expect_changes()
        self._waiting.append(job)
        return job

    def _check_size(self, tokens: int) -> None:
        if tokens > self._most_tokens:
            problem = (
                f"These options take {tokens:,} tokens at once, and the limit is {self._most_tokens:,}. Lower them."
            )
            raise LoraKitError(problem, code="request_too_large")

    def _retire(self) -> None:
        before, self._running = self._running, []
        for job in before:
            if not job.finish_reason:
                self._running.append(job)
            elif job.region:
                self._pool.release(job.region)

    def _admit(self) -> None:
        """In order of arrival, so that short requests cannot starve a long one of slots."""
        while self._waiting and len(self._running) < self._limits.batch_size:
            job = self._waiting[0]
            if not job.finish_reason:
                if job.decoder.cache_length:
                    size = min(job.decoder.cache_length, len(job.decoder.request.prompt) + self._first_slots)
                    kind = type(job.decoder), job.decoder.cache_kind, job.history
                    job.region = self._pool.acquire(job.decoder, kind, size)
                    if job.region is None:
                        return
                self._running.append(job)
            self._waiting.popleft()

    def _next_pass(self) -> list[Job]:
        """The first job, and those that can share its pass within the budget."""
        jobs, parts, kind = list[Job](), self._parts, None
        tokens = sequences = longest = 0
        for job in self._turns.offer(self._running):
            with job.failing():
                if parts.adapters.histories.get(job.adapter) is not job.history:
                    changed = f"The adapter '{job.adapter}' was removed" if job.adapter else "The base was merged into"
                    raise LoraKitError(f"{changed} while this request used it. Send the request again.")
                job.decoder.concurrency = len(self._running)
                job.plan_pass()
                self._check_size(job.tokens)
                if not job.find_slots(self._pool):
                    continue
                own = self._pass_kind(job)
                sizes = tokens + job.tokens, sequences + len(job.segments), max(longest, *map(len, job.segments))
                cost = sizes[0] if job.region or parts.network.is_packed else sizes[1] * sizes[2]
                if not jobs or (own == kind and cost <= self._limits.token_budget):
                    jobs.append(job)
                    self._turns.charge(job)
                    kind, (tokens, sequences, longest) = own, sizes
        return jobs

    def _pass_kind(self, job: Job) -> Hashable:
        parts, name = self._parts, job.adapter
        if wants_next_token(job, parts):
            unpadded = parts.tokens.chat.has_encoder and len(job.segments[0].ids)
            return name, job.decoder.request.length, job.passes, unpadded
        can_mix = (bool(job.region) or parts.network.is_packed) and self._passes.can_mix(name)
        return job.region is None, can_mix or (name,)  # a pass reads all its keys from the cache, or none

    def _run_pass(self, jobs: list[Job]) -> None:
        if not self._isolates:
            return self._run(jobs)
        before = [(job.passes, job.decoder.request.rng.bit_generator.state) for job in jobs]
        try:
            return self._run(jobs)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # which hold the pass's tensors
            if len(jobs) == 1:
                return jobs[0].fail(error)
        for job, (passes, state) in zip(jobs, before, strict=True):
            if job.segments and not job.finish_reason:  # it did not get its result
                if job.passes == passes:
                    job.decoder.request.rng.bit_generator.state = state
                self._run_pass([job])

    def _run(self, jobs: list[Job]) -> None:
        groups: dict[str | None, list[Job]] = collections.defaultdict(list)
        for job in jobs:
            groups[job.adapter].append(job)
        with self._parts.adapters.using(jobs[0].adapter, dropout=False):
            if wants_next_token(jobs[0], self._parts):
                return run_with_transformers(self._parts, jobs)
            with contextlib.suppress(CannotMixError):  # the same result, in a pass for each adapter
                return self._run_together(groups)
        for own in groups.values():
            self._run(own)

    def _run_together(self, groups: Mapping[str | None, list[Job]]) -> None:
        adapters, jobs = self._parts.adapters, list(itertools.chain(*groups.values()))
        shares = [Share(name, sum(j.tokens for j in own), sum(j.rows for j in own)) for name, own in groups.items()]
        states = self._states(jobs, shares)
        if not any(name and adapters.targets.head in adapters.layouts[name].modules for name in groups):
            return advance(self._choose(jobs, states, shares[0]))
        choices: dict[Job, Any] = {}
        for share, own in zip(shares, states.split([share.rows for share in shares]), strict=True):
            with adapters.using(share.adapter):
                choices |= self._choose(groups[share.adapter], own, share)
        advance(choices)

    def _states(self, jobs: Sequence[Job], shares: list[Share]) -> Tensor:
        """[rows, width]. The samples of a prompt begin alike, and without a cache equal segments need run only once."""
        segments = [segment for job in jobs for segment in job.segments]
        if jobs[0].region or len(shares) > 1:
            return self._passes.states(self.model, shares, segments, self._pool.cache if jobs[0].region else None)
        keys = [(segment.input_key, tuple(segment.rows.tolist())) for segment in segments]
        distinct = dict(zip(keys, segments, strict=True))
        rows = [len(each.rows) for each in distinct.values()]
        share = Share(shares[0].adapter, sum(map(len, distinct.values())), sum(rows))
        states = self._passes.states(self.model, [share], list(distinct.values()), None)
        if len(distinct) == len(segments):
            return states
        parts = dict(zip(distinct, states.split(rows), strict=True))
        return torch.cat([parts[key] for key in keys])

    def _choose(self, jobs: Sequence[Job], states: Tensor, share: Share) -> dict[Job, Any]:
        """From the jobs' states [rows, width], with the head of that share's adapter. Few logits are alive at once."""
        choices: dict[Job, Any] = {}
        count = max(1, self._parts.network.head_rows // max(job.rows for job in jobs))
        groups = [jobs[first : first + count] for first in range(0, len(jobs), count)]
        for some, own in zip(groups, states.split([sum(job.rows for job in some) for some in groups]), strict=True):
            choices |= choose(some, self._passes.logits(self.model, share, own))
        return choices


def generate_in_order(
    model: DecodingModel,
    requests: Iterable[tuple[int, Any]],
    settings: DecodeSettings,
    canvas: ArrayLike | None = None,
    watch: Callable[[Generation, int, int], object] | None = None,
) -> Iterator[Generation]:
    """The finished `samples` of each numbered prompt. Prompts are read as there is room, and an error is raised.

    `watch` gets each generation as it is queued, with its prompt's number and its sample's.
    """
    engine = Engine(model, token_budget=settings.token_budget, batch_size=settings.batch_size)
    streams = ((prompt, (number, n)) for number, prompt in requests for n in range(settings.samples))
    pending: collections.deque[Generation] = collections.deque()
    while True:
        for prompt, stream in itertools.islice(streams, max(0, settings.batch_size - len(engine))):
            pending.append(engine.add(prompt, settings, stream=stream, canvas=canvas))
            if watch:
                watch(pending[-1], *stream)
        if not pending:
            return
        for error in filter(None, (update.generation.error for update in engine.step())):
            raise error
        while pending and pending[0].finish_reason:
            yield pending.popleft()
