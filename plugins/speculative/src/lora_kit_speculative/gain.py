"""Measures a drafter against plain decoding."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from lora_kit import Model, answer_all
from lora_kit.commands import progress, quiet
from lora_kit.processes import on_main_process


def measure_gain(model: Model, drafter: str, prompts: Sequence[Any], options: Mapping[str, Any]) -> dict[str, float]:
    """One request at a time, and the two in turns. The first prompt is also answered before the clock starts."""
    drafting: Any = {"drafter": drafter}
    with quiet():
        ways = {"plain": model.decoding(**options), "drafted": model.decoding(**options, **drafting)}
    seconds, tokens, passes = (dict.fromkeys(ways, 0.0) for _ in range(3))
    with progress("Measuring", len(prompts) + 1) as advance:
        for number, prompt in enumerate([prompts[0], *prompts]):
            for way, settings in ways.items():
                started = time.perf_counter()
                (answer,) = answer_all(model, [(number, prompt)], settings)
                if number:
                    seconds[way] += time.perf_counter() - started
                    tokens[way] += len(answer.ids)
                    passes[way] += answer.passes
            advance()
    rates = {way: tokens[way] / seconds[way] for way in ways}
    gain = {"tokens_per_pass": tokens["drafted"] / passes["drafted"], "speedup": rates["drafted"] / rates["plain"]}
    return on_main_process(lambda: gain)
