"""Answers held-out prompts with one set of decoding options, and measures the answers."""

import collections
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lora_kit.builtin.evaluation.predictions import prediction_row
from lora_kit.builtin.prompts import Answer, Prompts
from lora_kit.builtin.scores.matching import Matcher, ResultMatcher
from lora_kit.builtin.scores.rewards import Rewards
from lora_kit.builtin.scores.structure import KINDS, is_alike, overlap
from lora_kit.commands import DecodeSettings
from lora_kit.decoding import CanvasDecoder
from lora_kit.model import Engine, Model, Prompt
from lora_kit.processes import on_main_process

_SCORED_AT_ONCE = 64  # answers in one call of a reward


@dataclass(frozen=True)
class Scoring:
    """At least one of the two. The score is the reward if there is one, and else exact match."""

    matcher: Matcher | None
    rewards: Rewards | None
    voter: Matcher  # says which samples agree

    @classmethod
    def of(cls, extract: str | None, rewards: Rewards | None) -> Self:
        """Without `extract`, answers are read as the most lenient built-in reward reads them."""
        if extract or not rewards:
            return cls(matcher := Matcher(extract), rewards, matcher)
        own = next(filter(None, map(rewards.matchers.get, ("math", "number", "exact"))), None)
        return cls(own or Matcher(), rewards, own or ResultMatcher())

    def measure(
        self, model: Model, prompts: Prompts, settings: DecodeSettings, write: Callable[[Mapping[str, Any]], object]
    ) -> dict[str, Any]:
        figures: dict[str, list[float]] = collections.defaultdict(list)  # a value for each prompt
        answered, seconds = prompts.answers(model, settings), 0.0
        counts = {kind: np.zeros(3, dtype=np.int64) for kind in KINDS}  # right, found and wanted, over all answers
        while True:
            started = time.perf_counter()
            some = list(itertools.islice(answered, max(1, _SCORED_AT_ONCE // settings.samples) * settings.samples))
            seconds += time.perf_counter() - started
            if not some:
                break
            rows = list(self._rows(model, some, settings, counts))
            for row in rows:
                write(row)
            for first in range(0, len(some), settings.samples):
                own = slice(first, first + settings.samples)
                for name, value in self._figures(model, some[own], rows[own]):
                    figures[name] += [] if np.isnan(value) else [value]
        shares = {kind: _shares(*own.tolist()) for kind, own in counts.items() if own[-1]}
        return _summary(figures, shares, seconds, settings.samples) | {"decoding": _used(model, settings)}

    def _rows(
        self, model: Model, some: Sequence[tuple[Prompt, Answer]], settings: DecodeSettings, counts: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        """It adds to the `counts`."""
        rewards, (prompts, answers) = self.rewards, zip(*some, strict=True)
        scores = rewards and on_main_process(lambda: rewards.score(model, prompts, answers))
        for index, (prompt, answer) in enumerate(some):
            row = prediction_row(model, prompt, answer, index, settings) | {"cut_off": answer.finish_reason == "length"}
            content = model.chat.read_answer(answer.text, prompt.ids, answer.ids)["content"]
            is_valid = settings.accepts(content) or settings.accepts(answer.text)  # a pattern may span the reasoning
            if matcher := self.matcher:
                found, wanted = matcher.read(model, prompt, answer), matcher.references(model, prompt)
                right = [each for each in wanted if matcher.agree(each, found)]
                row |= {"correct": bool(right), "extracted": None if found is None else str(found)}
                nearest = max(right or wanted, key=lambda each: sum(own[0] for own in overlap(each, found).values()))
                row |= {"extracted_reference": str(nearest)}
                is_valid = is_alike(nearest, found) if is_valid is None else is_valid
                for kind, own in overlap(nearest, found).items():
                    counts[kind] += own
            row |= {} if is_valid is None else {"valid": is_valid}
            if scores:
                row["reward"] = _known(scores.total[index])
                row["rewards"] = {name: _known(values[index]) for name, values in scores.parts.items()}
            yield row

    def _figures(
        self, model: Model, samples: Sequence[tuple[Prompt, Answer]], rows: Sequence[Mapping[str, Any]]
    ) -> Iterator[tuple[str, float]]:
        """Of one prompt. Its samples are not independent, so they count as one. NaN stands for no reward."""
        names = {"correct": "exact_match"} | {name: name for name in ("reward", "valid", "passes", "tokens", "cut_off")}
        columns = {name: [row[key] for row in rows] for key, name in names.items() if key in rows[0]}
        columns |= {f"rewards/{name}": [row["rewards"][name] for row in rows] for name in rows[0].get("rewards", ())}
        for name, values in columns.items():
            known = [value for value in values if value is not None]
            yield name, float(np.mean(known)) if known else np.nan
        scores = np.array(columns["reward" if self.rewards else "exact_match"], dtype=np.float64)  # [samples]
        is_known = ~np.isnan(scores)
        if len(samples) > 1 and is_known.any():
            for k in sorted({*(2**n for n in range(len(samples).bit_length())), len(samples)}):
                yield f"pass_at_k/{k}", best_of(scores[is_known], k)
            voter = self.voter
            parts = [voter.read(model, prompt, answer) for prompt, answer in itertools.compress(samples, is_known)]
            yield "majority", majority_score(parts, scores[is_known], voter.agree)


def _summary(
    figures: Mapping[str, Sequence[float]], shares: dict[str, Any], seconds: float, samples: int
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, values in figures.items():
        group, is_nested, key = name.partition("/")
        mean = float(np.mean(values)) if values else None
        found[group] = found.get(group, {}) | {key: mean} if is_nested else mean
        if name in ("exact_match", "reward"):
            found[f"{name}_stderr"] = float(np.std(values, ddof=1) / len(values) ** 0.5) if len(values) > 1 else None
    if "reward" in figures and (left_out := len(figures["passes"]) - len(figures["reward"])):
        found["examples_without_reward"] = left_out
    return found | shares | {"seconds": seconds, "tokens_per_second": sum(figures["tokens"]) * samples / seconds}


def _shares(right: int, found: int, wanted: int) -> dict[str, float | None]:
    return {"precision": right / found if found else None, "recall": right / wanted, "f1": 2 * right / (found + wanted)}


def _used(model: Model, settings: DecodeSettings) -> dict[str, Any]:
    decoder = Engine(model).add([model.chat.end_id], settings).decoder
    left_out = {*CanvasDecoder.supported_options} - {*decoder.supported_options}
    used = settings.model_dump(mode="json", exclude_defaults=True, exclude={"batch_size", "token_budget", *left_out})
    return {"max_new_tokens": settings.max_new_tokens, "temperature": settings.temperature} | used


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def best_of(scores: NDArray[np.float64], k: int) -> float:
    """The mean, over all ways to take k of the scores, of their highest. For scores of 0 and 1 that is pass@k."""
    n, k = len(scores), min(k, len(scores))
    ranks = np.arange(n - 1)
    # [n]: the chance that none of the i highest is taken.
    passed_over = np.cumprod([1.0, *np.maximum(n - ranks - k, 0) / (n - ranks)])
    return float(np.sort(scores)[::-1] @ -np.diff(passed_over, append=0.0))


def majority_score(parts: Sequence[Any], scores: NDArray[np.float64], agree: Callable[[Any, Any], bool]) -> float:
    """The mean score of the most common answer, and of any that tie with it. One with no result has no vote."""
    groups: list[list[int]] = []
    for index in (index for index, part in enumerate(parts) if part is not None):
        if group := next((group for group in groups if agree(parts[group[0]], parts[index])), None):
            group.append(index)
        else:
            groups.append([index])
    most = max(map(len, groups), default=0)
    return float(scores[[index for group in groups if len(group) == most for index in group] or ...].mean())
