"""Verifies a tree of drafts and drafts the next, in one pass.

A draft is accepted only if it is the token that the model draws at its place, with the random number that plain
decoding would use there. So drafts decide how many passes an answer takes, and nothing else.
"""

import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_kit import LoraKitError
from lora_kit.commands import WarnOnce
from lora_kit.decoding import AutoregressiveDecoder, DecodingModel, Gaps, Request
from lora_kit.layers import Segment, Span
from lora_kit_speculative.phrases import FILE, NO_PHRASES, Phrases, read_phrases
from lora_kit_speculative.planner import Costs, Guess, Node, Planner
from lora_kit_speculative.settings import LONGEST_BLOCK, LOOKUP, USUAL_BLOCK, DraftSettings

_MOST_TOKENS = 63  # draft and noisy, in a pass
_LONGEST_PROMPT = 256  # that shares its pass with drafts. Attention to a tree takes a mask of queries by keys
_GUESSES = 6  # for each place
_TOKEN_COSTS = {"cpu": 1 / 24, "mps": 1 / 24, "cuda": 1 / 96}
_CONFIG = "adapter_config.json"
_warn_once = WarnOnce()
_phrases = weakref.WeakKeyDictionary[DecodingModel, dict[str, tuple[object, Phrases]]]()  # by drafter, with its info


class Outcome(NamedTuple):
    """The model's token after each node, [nodes], and the drafter's guesses, [noisy tokens, guesses]."""

    tokens: Any
    probability: Any
    guesses: Any
    chances: Any


def check_model(model: DecodingModel) -> None:
    name = model.backbone.name
    if model.pattern != "causal":
        advice = "Leave it out, and see --decoder for any way of its own to draft."
        raise LoraKitError(f"A drafter is for causal models, and {name} is not one. {advice}", option="drafter")
    if not model.supports_cache:
        raise LoraKitError(
            f"Drafts need lora-kit's own cache, which {name} cannot give this type of model, or one whose rotary "
            "frequencies change with the length. Do without a drafter.",
            option="drafter",
        )


def _stacked(model: DecodingModel, source: str) -> str:
    try:
        return model.stack_adapter(source)
    except LoraKitError as error:
        if (begun := Path(source, "round-1")).is_dir() and not begun.with_name(_CONFIG).exists():
            problem = f"The run in {source} has not finished. Finish it with --resume, or give {begun}."
            raise LoraKitError(problem, option="drafter") from error
        raise


def _block_of(model: DecodingModel, drafter: str) -> int:
    info = model.adapter_info[drafter]
    if type(block := info.training.get("draft_block", USUAL_BLOCK)) is not int or not 1 <= block <= LONGEST_BLOCK:
        raise LoraKitError(f"The record in {info.folder} is damaged (draft_block: {block!r}). Restore it from a copy.")
    return block


def _phrases_of(model: DecodingModel, drafter: str) -> Phrases:
    """They are read once with the drafter, and like it stay in use whatever becomes of its folder."""
    info, known = model.adapter_info[drafter], _phrases.setdefault(model, {})
    if drafter in known and known[drafter][0] is info:
        return known[drafter][1]
    if info.folder and (info.folder / FILE).exists():
        found = read_phrases(info.folder / FILE, len(model.allowed_tokens))
    else:
        found = NO_PHRASES
        _warn_once(f"{info.folder or drafter} has no {FILE}, so it drafts without the model's usual phrases.")
    known[drafter] = info, found
    return found


class SpeculativeDecoder(AutoregressiveDecoder):
    """A pass's tokens take the cache's slots in order, so the likeliest drafts lie at their positions. One that is
    accepted elsewhere runs again in the next pass.
    """

    def __init__(self, model: DecodingModel, request: Request) -> None:
        super().__init__(model, request)
        settings = request.settings
        assert isinstance(settings, DraftSettings) and settings.drafter
        self._drafter = None if settings.drafter == LOOKUP else model.stack_adapter(settings.drafter)
        block = _block_of(model, self._drafter) if self._drafter and settings.draft_noise else 0
        phrases = _phrases_of(model, self._drafter) if self._drafter and settings.draft_lookup else NO_PHRASES
        text = self.ids[self.ids < len(model.allowed_tokens)].tolist()  # no answer repeats an image
        self._planner = Planner(text, settings.draft_lookup, block, model.stop_ids, phrases)
        self._cost = settings.draft_cost or _TOKEN_COSTS.get(model.device.type, _TOKEN_COSTS["cuda"])
        self._noise = np.random.default_rng(0)  # apart from the request's, whose numbers decide the answer
        self._nodes: list[Node] = []  # of this pass, as its rows have them
        self.cache_length += _MOST_TOKENS

    @classmethod
    def check_supported(cls, model: DecodingModel, settings: Any) -> None:
        check_model(model)
        if not getattr(settings, "drafter", None):
            raise LoraKitError("--decoder speculative needs --drafter. Give a folder, or lookup.", option="drafter")
        if settings.drafter != LOOKUP:
            _block_of(model, drafter := _stacked(model, settings.drafter))
            if settings.draft_lookup:
                _phrases_of(model, drafter)
        if not settings.draft_lookup and (settings.drafter == LOOKUP or not settings.draft_noise):
            other = "--drafter lookup" if settings.drafter == LOOKUP else "--no-draft-noise"
            raise LoraKitError(f"--no-draft-lookup with {other} leaves no drafts. Leave it out.", option="draft_lookup")

    def segments(self) -> list[Segment]:
        cached, done = len(self.cached_ids), len(self.tokens)
        pending, share = len(self.ids) - cached, self.request.settings.token_budget // self.concurrency
        room = max(0, min(_MOST_TOKENS, share - pending)) * (pending <= _LONGEST_PROMPT)
        costs = Costs(self._cost, self.concurrency, room)
        self._nodes = self._planner.plan(int(self.ids[-1]), self.request.length - done - 1, costs).walk()
        self.sampler.expect([done + node.depth for node in self._nodes])
        if not any(node.noise for node in self._nodes):
            return [self._clean()[0]] if len(self._nodes) > 1 else super().segments()
        clean, seen = self._clean()
        return [clean, self._noisy(seen)]

    def _clean(self) -> tuple[Segment, list[tuple[range, ...]]]:
        """The text that is not cached, then the drafts. Also the keys that each node sees."""
        cached, root = len(self.cached_ids), len(self.ids) - 1
        seen: dict[Node, tuple[range, ...]] = {self._nodes[0]: (range(root + 1),)}
        spans = [Span(range(root + 1 - cached), (range(root + 1),), causal=True)]
        for slot, node in enumerate(self._nodes[1:], root + 1):
            assert node.parent
            seen[node] = _joined(seen[node.parent], range(slot, slot + 1))
            goes_on = node.parent is self._nodes[slot - root - 1]
            first = spans.pop().queries.start if goes_on else slot - cached
            spans.append(Span(range(first, slot + 1 - cached), seen[node], causal=True))
        ids = np.append(self.ids[cached:-1], [node.token for node in self._nodes])
        positions = np.append(np.arange(cached, root), [root + node.depth for node in self._nodes])
        rows = np.arange(root - cached, len(ids))
        return Segment(ids, positions, rows, tuple(spans), slots=cached + np.arange(len(ids))), list(seen.values())

    def _noisy(self, seen: list[tuple[range, ...]]) -> Segment:
        """A block's first token stands for the one that its node is about to choose."""
        start, positions, spans = len(self.ids) - 1 + len(self._nodes), list[int](), []
        for node, keys in zip(self._nodes, seen, strict=True):
            if own := range(len(positions), len(positions) + node.noise):
                spans.append(Span(own, _joined(keys, range(start + own.start, start + own.stop)), causal=True))
                positions += range(len(self.ids) + node.depth, len(self.ids) + node.depth + node.noise)
        ids, rows = self._noise.integers(len(self.model.allowed_tokens), size=len(positions)), np.arange(len(positions))
        return Segment(ids, np.array(positions), rows, tuple(spans), slots=start + rows, adapter=self._drafter)

    def gaps(self) -> list[Gaps]:
        texts: dict[Node | None, list[int]] = {}
        for node in self._nodes:
            texts[node] = [*texts[node.parent], node.token] if node.parent else self.tokens
        return [Gaps([*text, -1], [len(text)]) for text in texts.values()]

    def shared_sampling(self) -> Any:
        return None if any(node.noise for node in self._nodes) else self.sampler.shared()

    def choose(self, logits: Tensor) -> Outcome:
        choice, noisy = self.sampler(logits[: len(self._nodes)]), logits[len(self._nodes) :]
        chances, guesses = noisy.softmax(-1, dtype=torch.float32).topk(min(_GUESSES, logits.shape[1]))
        # The engine ends a request at a NaN. Beside noise it may be the drafter's, which masked attention passes on.
        probability = choice.probability.nan_to_num(-1) if len(noisy) else choice.probability
        return Outcome(choice.tokens, probability, guesses, chances.nan_to_num(0))

    def update(self, choice: Any) -> None:
        if choice.probability.min() < 0:
            _warn_once("The drafter overflowed, so some answers go on without it. Try --dtype bf16 or fp32.")
            self._planner.block = 0
            return
        chosen, path = dict(zip(self._nodes, choice.tokens.tolist(), strict=True)), [self._nodes[0]]
        while child := path[-1].children.get(chosen[path[-1]]):
            path.append(child)
        known, in_place = len(self.ids), sum(map(lambda a, b: a is b, path, self._nodes))
        tokens = self.add_tokens([chosen[node] for node in path])
        self._planner.advance(tokens, self._guesses(choice, path)[len(tokens) - len(path) :])
        self.cached_ids = self.ids[: known + in_place - 1]

    def _guesses(self, choice: Outcome, path: list[Node]) -> list[Guess]:
        """For the places after the new tokens, from the last block on their path that reaches beyond them."""
        for skipped, node in enumerate(reversed(path)):
            if node.noise > skipped:
                first = sum(each.noise for each in self._nodes[: self._nodes.index(node)])
                own = slice(first + skipped, first + node.noise)
                pairs = zip(choice.guesses[own].tolist(), choice.chances[own].tolist(), strict=True)
                return [dict(zip(*pair, strict=True)) for pair in pairs]
        return []


def _joined(runs: tuple[range, ...], more: range) -> tuple[range, ...]:
    *first, last = runs
    return (*first, range(last.start, more.stop)) if last.stop == more.start else (*runs, more)
