"""Calls reward functions in TRL's convention, and checks what they return."""

import asyncio
import collections
import copy
import functools
import inspect
import itertools
import numbers
import re
import reprlib
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lora_kit.builtin.readers.fields import CHATS
from lora_kit.builtin.scores.matching import Completion, Matcher
from lora_kit.builtin.scores.reward_sources import Reward, RewardSource, find_rewards
from lora_kit.commands import LoraKitError, WarnOnce
from lora_kit.model import Model, Prompt
from lora_kit.readers import normal_name

_OWN_METRICS = re.compile(
    r"step|loss|lr|grad_norm|tokens|skipped|kl|clip_ratio|reward(_std)?|\w*seconds|(start_)?eval_.*"
)
_ENDED = {"global_step": 1, "max_steps": 1, "epoch": 1.0, "num_train_epochs": 1, "run_name": ""}
_LARGEST = 1e15  # a gradient's squared norm must stay within float32


@dataclass
class Scores:
    """The rewards of some answers."""

    total: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    """[answers], weighted. NaN where every reward gave None."""
    parts: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """Each reward's, unweighted."""
    metrics: dict[str, list[float]] = field(default_factory=lambda: collections.defaultdict(list))
    """From `log_metric`."""
    extras: dict[str, list[Any]] = field(default_factory=dict)
    """From `log_extra`."""


class Rewards:
    """One or several rewards: functions in TRL's convention, or names as `--reward` takes them."""

    def __init__(self, sources: RewardSource | Sequence[RewardSource], weights: Sequence[float] | None = None) -> None:
        self._each = find_rewards(sources)
        self._weights = np.array(weights or [1.0] * len(self._each))
        if len(self._weights) != len(self._each):
            raise LoraKitError(
                f"--reward-weights has {len(self._weights)} weights for {len(self._each)} rewards. Give one for each."
            )
        self.sources = [reward.source for reward in self._each]
        """As a config file has them."""
        self.files = [reward.file for reward in self._each if reward.file]
        self.matchers = {each.source: each.scorer for each in self._each if isinstance(each.scorer, Matcher)}
        """Those that compare an answer with the row's: `exact`, `number` or `math`."""
        self._columns: dict[str, None] = {}
        self._warn_once = WarnOnce()

    def __repr__(self) -> str:
        return f"<Rewards {', '.join(self.sources)}>"

    def check(self, model: Model, prompt: Prompt) -> None:
        """For `Prompts`: refuse a row that a comparison cannot read, and note its columns, which every call gets."""
        self._columns |= {name: None for name in prompt.row if normal_name(name) != "prompt"}
        for matcher in self.matchers.values():
            matcher.references(model, prompt)

    def score(
        self, model: Model, rows: Sequence[Prompt], answers: Sequence[Completion], **trainer_state: Any
    ) -> Scores:
        """`rows` has each answer's. Without a `trainer_state`, functions are told that training has ended."""
        scores, state = Scores(), _ENDED | trainer_state
        for reward in self._each:
            if isinstance(reward.scorer, Matcher):
                right = [reward.scorer.is_right(model, row, each) for row, each in zip(rows, answers, strict=True)]
                scores.parts[reward.name] = np.array(right, dtype=np.float64)
                continue
            call = functools.partial(self._call, reward.scorer, SimpleNamespace(**state))
            with reward.running():
                try:
                    values = call(rows, answers, scores)
                except (Exception, SystemExit) as error:  # a user's function may raise anything, or run code that exits
                    raise _failure(reward, error, _culprit(call, rows, answers)) from error
            scores.parts[reward.name] = self._checked(reward.name, values, rows)
        parts = np.stack(list(scores.parts.values()))  # [rewards, answers]
        scores.total = np.where(np.isnan(parts).all(0), np.nan, self._weights @ np.nan_to_num(parts))
        if (abs(scores.total) > _LARGEST).any():
            raise LoraKitError(f"A weighted reward is beyond ±{_LARGEST:g}. Lower --reward-weights.")
        return scores

    def _call(
        self,
        function: Callable[..., Any],
        state: SimpleNamespace,
        rows: Sequence[Prompt],
        answers: Sequence[Completion],
        scores: Scores,
    ) -> Any:
        columns = {name: [row.row.get(name) for row in rows] for name in self._columns}
        columns["prompts"] = [row.messages if _is_chat(row) else row.messages[-1]["content"] for row in rows]
        columns["completions"] = [
            [{"role": "assistant", "content": each.text}] if _is_chat(row) else each.text
            for row, each in zip(rows, answers, strict=True)
        ]
        columns["completion_ids"] = [each.ids for each in answers]
        taken = inspect.signature(function).parameters
        # d1's trainer passes these too, and its functions require them.
        extras = {"step": state.global_step, "run_name": state.run_name}
        keywords = {name: value for name, value in extras.items() if name in taken}
        keywords |= {name: list(map(copy.deepcopy, values)) for name, values in columns.items()}
        keywords |= {
            "trainer_state": state,
            "log_metric": lambda name, value: scores.metrics[_metric_name(name)].append(float(value)),
            "log_extra": lambda column, values: scores.extras.update({column: list(values)}),
        }
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in taken.values()):
            keywords = {name: value for name, value in keywords.items() if name in taken}
        result = function(**keywords)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        return result

    def _checked(self, name: str, values: Any, rows: Sequence[Prompt]) -> NDArray[np.float64]:
        """[answers], with NaN for None."""
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(rows):
            found = f"{len(values)} values" if isinstance(values, list | tuple) else _shown(values)
            raise LoraKitError(
                f"The reward '{name}' returned {found} for {len(rows)} answers, in the batch that begins with "
                f"{rows[0].where}. Return a list with a number or None for each."
            )
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        for row, value in zip(rows, values, strict=True):
            if value is not None and (not isinstance(value, numbers.Real) or abs(value) > _LARGEST):  # type: ignore[operator]
                raise LoraKitError(
                    f"The reward '{name}' returned {_shown(value)} for {row.where}. "
                    f"Return a number within ±{_LARGEST:g}, or None to leave the answer out."
                )
            if value != value:
                notice = f"The reward '{name}' returned NaN, first for {row.where}. As in TRL, that counts as None."
                self._warn_once(notice, key=name)
        return np.array(values, dtype=np.float64)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since clients keep their connections in it. Its own thread lets it work in a notebook."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _metric_name(name: str) -> str:
    """Apart from the figures that the run itself keeps."""
    return f"logged/{name}" if _OWN_METRICS.fullmatch(name) else name


def _is_chat(row: Prompt) -> bool:
    values = {normal_name(name): value for name, value in row.columns.items()}
    is_listed = any(isinstance(values.get(name), list) for name in ("prompt", *CHATS))
    return is_listed or values.get("messages") is not None or row.messages[-1]["role"] == "assistant"


def _shown(value: object) -> str:
    is_huge = isinstance(value, int) and value.bit_length() > 128  # Python will not print the longest
    return "a number of over 38 digits" if is_huge else reprlib.repr(value)


def _failure(reward: Reward, error: BaseException, where: str) -> LoraKitError:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == reward.file]
    line = f" at line {frames[-1].lineno}" if frames else ""
    return LoraKitError(
        f"The reward '{reward.name}' raised {type(error).__name__}: {error}{line}, on {where}. Fix the function or "
        "the row."
    )


def _culprit(call: Callable[..., Any], rows: Sequence[Prompt], answers: Sequence[Completion]) -> str:
    """The first row on whose answers alone the call fails."""
    for _, members in itertools.groupby(range(len(rows)), lambda index: id(rows[index])):
        own = list(members)
        try:
            call([rows[index] for index in own], [answers[index] for index in own], Scores())
        except (Exception, SystemExit):
            return rows[own[0]].where
    return f"the batch that begins with {rows[0].where}"
