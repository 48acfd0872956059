"""A step of `grpo` with the dual cache, against the usual way: padded batches, full logits, every group scored."""

import functools
import statistics
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.baseline import Baseline
from benchmarks.measure import timed
from benchmarks.training import Ours
from lora_kit import Prompt
from lora_kit.objectives import Step
from lora_kit.scores import Rewards
from lora_kit_rl.policy import GRPO
from lora_kit_rl.settings import GRPOSettings, RolloutSettings

PROMPT_LENGTHS = (80, 112, 144, 176)
GROUP, CANVAS, BLOCK, PASSES, DRAWS = 4, 64, 32, 32, 2


def _reward(completions: list[str]) -> list[float]:
    """One group in four has no signal."""
    return [float(index >= GROUP and index % 2) for index in range(len(completions))]


def _usual_step(side: Baseline, prompts: list[list[int]]) -> None:
    rows = [torch.tensor(prompt[::-1]) for prompt in prompts for _ in range(GROUP)]
    ids = pad_sequence(rows, batch_first=True).flip(1).to(side.device)  # padded on the left
    ids = F.pad(ids, (0, CANVAS), value=side.mask_id)
    seen, start = (ids != 0)[:, None, None].expand(-1, 1, ids.shape[1], -1), ids.shape[1] - CANVAS

    def logits(inputs: Tensor) -> Tensor:
        """[answers, canvas, vocabulary]"""
        with torch.autocast(side.device.type, side.dtype, enabled=side.dtype != torch.float32):
            return side.module(input_ids=inputs, attention_mask=seen).logits[:, start - 1 : -1].float()

    for number in range(PASSES):
        first = number * CANVAS // PASSES // BLOCK * BLOCK
        with torch.no_grad():
            chances = logits(ids)[:, first : first + BLOCK].softmax(-1)
        chances[..., side.mask_id] = 0
        tokens = chances.flatten(0, 1).multinomial(1).view(len(ids), BLOCK)
        block = ids[:, start + first : start + first + BLOCK]
        confidence = chances.gather(2, tokens[..., None])[..., 0].masked_fill(block != side.mask_id, -1)
        chosen = confidence.topk(CANVAS // PASSES).indices
        block.scatter_(1, chosen, tokens.gather(1, chosen))
    rewards = torch.tensor(_reward([""] * len(ids)), device=side.device).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten() * GROUP / (GROUP - 1)
    for _ in range(DRAWS):
        drawn = (torch.rand(len(ids), CANVAS).argsort(1) < torch.randint(CANVAS + 1, (len(ids), 1))).to(side.device)
        for mask in (drawn, ~drawn):
            noisy = ids.masked_fill(F.pad(mask, (start, 0)), side.mask_id)
            losses = F.cross_entropy(logits(noisy).flatten(0, 1), ids[:, start:].flatten(), reduction="none")
            bounds = (losses.view_as(mask) * mask).sum(1) * (CANVAS + 1) / mask.sum(1).clamp(min=1)
            ((advantages * bounds).mean() / CANVAS / (2 * DRAWS)).backward()
    torch.nn.utils.clip_grad_norm_(side.parameters, 1.0)
    side.optimizer.step()
    side.optimizer.zero_grad()


def _our_step(side: Ours, prompts: list[list[int]]) -> None:
    decoding = {"max_new_tokens": CANVAS, "block_length": BLOCK, "generation_steps": PASSES, "temperature": 1.0}
    rollouts = RolloutSettings(**decoding, cache="dual", end_penalty=1e4)
    objective = GRPO(Rewards(_reward, None), GRPOSettings(group_size=GROUP, draws=DRAWS), rollouts)
    objective.check(side.model)
    side.model.adapter_info["default"].training.update(planned_steps=1, planned_epochs=1.0)  # as a run would
    rows = [Prompt("", [{"role": "user", "content": ""}], None, prompt, None) for prompt in prompts]
    same = {"training": True, "seed": 0, "first_place": 0, "token_budget": 2048, "backward": Tensor.backward}
    metrics = objective.run(side.model, Step(model=side.model, examples=rows, **same))
    assert metrics["completions/mean_passes"].total == PASSES * GROUP * len(rows), "both must do the whole work"
    side.optimizer.step(side.optimizer.gradients(), 1e-4, loss_is_finite=True)


def step(folder: Path, dtype: torch.dtype, device: torch.device, steps: int) -> None:
    sides = (
        functools.partial(_usual_step, Baseline(folder, dtype, device)),
        functools.partial(_our_step, Ours(folder, dtype, device)),
    )
    rng, seconds = np.random.default_rng(0), []
    for lengths in [(4, 4), *[PROMPT_LENGTHS] * steps]:  # the first warms up
        prompts = [rng.integers(5, 300, length).tolist() for length in lengths]
        seconds.append([timed(device, functools.partial(side, prompts))[0] for side in sides])
    theirs, ours = map(statistics.median, zip(*seconds[1:], strict=True))
    print(f"grpo, {folder.name}, {dtype}: baseline {theirs:.1f} s a step, lora-kit {ours:.1f}, {theirs / ours:.2f}x")
