"""Generating the demo's answers, against one token a pass with logits at every position."""

import json
import statistics
from pathlib import Path

import numpy as np
import torch

import lora_kit
from benchmarks.measure import timed
from lora_kit.data.reading.standard import Conversation


@torch.no_grad()
def one_token_a_pass(model: lora_kit.Model, prompts: list[str]) -> list[str]:
    """The makers' sampler. It runs on our packed layers, so only the way of decoding is compared."""
    length = model.decoding().max_new_tokens
    starts = [model.chat.prompt_ids(Conversation("", [{"role": "user", "content": prompt}])) for prompt in prompts]
    canvases = [np.array(ids + [model.mask_id] * length) for ids in starts]
    for _ in range(length):
        for canvas, logits in zip(canvases, model.logits(canvases), strict=True):
            masks = np.flatnonzero(canvas == model.mask_id)
            scores = logits[masks - model.backbone.shift].float()
            scores[:, model.mask_id] = -torch.inf
            confidence, tokens = scores.softmax(-1).max(-1)
            canvas[masks[int(confidence.argmax())]] = int(tokens[confidence.argmax()])
    return [model.chat.answer_text(canvas[-length:].tolist()) for canvas in canvases]


def decoding(adapter: Path, data: Path, device: torch.device) -> None:
    if not adapter.exists():
        return print(f"Decoding is not measured: {adapter} is missing. Run `make demo` first.")
    model = lora_kit.load(adapter, device=device)
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    sides = {"baseline": lambda prompts: one_token_a_pass(model, prompts), "lora-kit": model.generate}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    right = dict.fromkeys(sides, 0)
    for start in range(0, len(rows), 16):
        chunk = rows[start : start + 16]
        for name, generate in sides.items():
            seconds, answers = timed(device, lambda: generate([row["prompt"] for row in chunk]))  # noqa: B023
            rates[name].append(len(chunk) / seconds)
            right[name] += sum(answer.strip() == row["completion"] for answer, row in zip(answers, chunk, strict=True))
    theirs, ours = map(statistics.median, rates.values())
    print(
        f"decoding: baseline {theirs:.2f} answers/s, lora-kit {ours:.2f}, {ours / theirs:.1f}x; "
        f"right of {len(rows)}: {right}"
    )
