"""The log-likelihood of answers after their prompts: exact, or for diffusion the bound on it."""

import collections
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from lora_kit.commands import LoraKitError, Settings
from lora_kit.layers import Segment, chunk_rows, to_device
from lora_kit.model import Likelihood, Model
from lora_kit.objectives import Example, Scored, masked, with_shared_prefix

_PASSES_AT_ONCE = 256  # whose inputs are held in memory, to be packed together
Ids = NDArray[np.int64]


class LikelihoodSettings(Settings):
    draws: int = Field(ge=1, le=2**16)
    guidance: float = Field(ge=0)
    seed: int = Field(ge=0, lt=2**63)
    token_budget: int = Field(ge=1)


class _Term(NamedTuple):
    """A part of an answer's value, or a check of whether it is greedy, or both."""

    answer: int
    prompt_length: int
    scored: Scored
    is_check: bool


@torch.no_grad()
def log_likelihood(
    model: Model, prompts: Sequence[Ids], answers: Sequence[Ids], suffix: Ids, **options: Any
) -> list[Likelihood]:
    settings, name, has_mask = LikelihoodSettings(**options), model.backbone.name, model.backbone.uses_mask
    if len(prompts) != len(answers):
        raise LoraKitError(f"There are {len(prompts):,} prompts and {len(answers):,} answers. Give one for each.")
    if settings.guidance and not has_mask:
        raise LoraKitError(f"--guidance masks the prompt, and {name} has no mask token. Leave it out.")
    if len(suffix) and not model.backbone.is_diffusion:
        raise LoraKitError(f"No token of {name} sees those after it, so a suffix would have no effect. Leave it out.")
    examples = [_example(model, prompt, answer, suffix) for prompt, answer in zip(prompts, answers, strict=True)]
    values, is_greedy = np.zeros(len(examples)), np.ones(len(examples), dtype=np.bool_)

    def first_terms() -> Iterator[_Term]:
        for index, example in enumerate(examples):
            start, count = int(example.answer.argmax()), settings.draws if model.backbone.is_diffusion else 1
            # Seeded by the prompt, so that its answers are masked alike, and compared with less noise.
            rng = np.random.default_rng([settings.seed, zlib.crc32(example.ids[:start].tobytes())])
            draws = model.objective.likelihood_draws(model, example, count, rng)
            if model.backbone.has_blocks:
                draws = with_shared_prefix(draws, settings.token_budget // (2 if settings.guidance else 1))
            yield from (_Term(index, start, draw, not has_mask) for draw in draws if len(draw))
            if has_mask:
                yield _next_token(model, index, example, 0)

    def add(terms: Iterable[_Term]) -> None:
        for some in _in_chunks(terms, _PASSES_AT_ONCE * settings.token_budget):
            for term, log_probabilities, is_top in _run(model, some, settings):
                values[term.answer] += log_probabilities @ term.scored.weights
                is_greedy[term.answer] &= not term.is_check or is_top.all()

    with model.using_adapter(model.active_adapter, dropout=False):
        add(first_terms())
        # Each further token takes a sequence of its own, so only answers that are right so far go on.
        lengths = np.array([example.answer.sum() for example in examples], dtype=np.int64)
        for known in range(1, lengths.max(initial=0) if has_mask else 0):
            going_on = np.flatnonzero(is_greedy & (lengths > known)).tolist()
            add(_next_token(model, index, examples[index], known) for index in going_on)
    return [Likelihood(*found) for found in zip(values.tolist(), is_greedy.tolist(), strict=True)]


def _example(model: Model, prompt: Ids, answer: Ids, suffix: Ids) -> Example:
    ids = np.concatenate([prompt, answer, suffix])
    length = len(ids) - (not model.backbone.is_diffusion)  # a causal model skips the last
    if model.max_length and length > model.max_length and not model.chat.has_encoder:
        problem = f"A sequence has {length:,} tokens, and the model takes {model.max_length:,}. Shorten it."
        raise LoraKitError(problem, code="context_length_exceeded")
    return Example(ids, np.repeat([False, True, False], [len(prompt), len(answer), len(suffix)]))


def _next_token(model: Model, index: int, example: Example, known: int) -> _Term:
    """The token after the answer's first `known`, with all the rest masked. It adds nothing to the value."""
    start, places = int(example.answer.argmax()), np.arange(len(example))
    noisy = np.where(example.answer & (places >= start + known), model.mask_id or 0, example.ids)
    return _Term(index, start, masked(model, example, places == start + known, 0.0, noisy), True)


def _in_chunks(terms: Iterable[_Term], tokens: int) -> Iterator[list[_Term]]:
    chunk, held = [], 0
    for term in terms:
        chunk.append(term)
        if (held := held + len(term.scored)) >= tokens:
            yield chunk
            chunk, held = [], 0
    yield chunk


def _run(
    model: Model, terms: Sequence[_Term], settings: LikelihoodSettings
) -> Iterator[tuple[_Term, NDArray[np.float64], NDArray[np.bool_]]]:
    """Each term, with its targets' log-probabilities and whether each is the most probable. Equal inputs run once."""
    by_input: dict[Hashable, list[_Term]] = collections.defaultdict(list)
    for term in terms:
        by_input[term.scored.segment.input_key, settings.guidance and term.prompt_length].append(term)
    inputs = list(by_input.values())
    budget = settings.token_budget // (2 if settings.guidance else 1)
    for group in model.group([len(sharing[0].scored) for sharing in inputs], budget):
        segments, unguided, rows, first_row = [], [], [], 0
        for sharing in (inputs[index] for index in group):
            wanted, places = np.unique(np.concatenate([t.scored.segment.rows for t in sharing]), return_inverse=True)
            segments.append(segment := replace(sharing[0].scored.segment, rows=wanted))
            if settings.guidance:
                in_prompt = segment.positions < sharing[0].prompt_length
                unguided.append(replace(segment, ids=np.where(in_prompt, model.mask_id or 0, segment.ids)))
            rows.append(first_row + places)
            first_row += len(wanted)
        served = [term for index in group for term in inputs[index]]
        targets = np.concatenate([term.scored.targets for term in served])
        found = _score(model, [*segments, *unguided], np.concatenate(rows), targets, settings.guidance)
        ends = np.cumsum([len(term.scored.targets) for term in served])[:-1]
        yield from zip(served, *(np.split(column, ends) for column in found), strict=True)


def _score(
    model: Model,
    segments: Sequence[Segment],
    rows: NDArray[np.int64],
    targets: NDArray[np.int64],
    guidance: float,
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """One pass. For each of the `targets` at its row: its log-probability, and whether it is the most probable.

    With guidance, the second half of the segments is the first with the prompts masked.
    """
    states = model.states(segments).unflatten(0, (2 if guidance else 1, -1))  # [copies, rows, width]
    log_probabilities, is_top = np.empty(len(targets)), np.empty(len(targets), dtype=np.bool_)
    for start in range(0, states.shape[1], size := chunk_rows(model.vocabulary_size, model.device)):
        chunk = states[:, start : start + size]
        logits = model.head(chunk[0]).float()  # [chunk, vocabulary]
        if guidance:
            logits += guidance * (logits - model.head(chunk[1]).float())
        own = (start <= rows) & (rows < start + len(logits))
        at, wanted = to_device(rows[own] - start, logits.device), to_device(targets[own], logits.device)
        log_probabilities[own] = logits.log_softmax(-1)[at, wanted].cpu().numpy()
        is_top[own] = (logits.argmax(-1)[at] == wanted).cpu().numpy()
    return log_probabilities, is_top
