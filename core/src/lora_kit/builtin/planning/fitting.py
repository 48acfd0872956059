"""Fits a run into the free memory: chooses its token budget and checkpointing, or stops it if it cannot fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import psutil
import torch

from lora_kit.builtin.planning.memory import CUDA_CONTEXT, USABLE, Workload, first_fitting
from lora_kit.builtin.planning.sizes import Sizes
from lora_kit.commands import LoraKitError, log, size_text
from lora_kit.layers import free_memory
from lora_kit.objectives import Supervised
from lora_kit.processes import gather, process_count
from lora_kit.training import Monitor

_SAMPLED = 2000  # examples


class MemoryFit(Monitor):
    def __post_init__(self) -> None:
        model, count, batch = self.model, len(self.examples), self.settings.batch_size
        sample = [self.objective.lengths(self.examples[at]) for at in range(0, count, max(1, count // _SAMPLED))]
        totals, sizes = np.array([sum(lengths) for lengths in sample]), Sizes.of(model, self.trained)
        self.tokens = round(totals.mean() * self.total_examples)
        self.mean_length = float(np.mean([length for lengths in sample for length in lengths]))
        self.copies = 1.5 if sizes.block_size else 1  # between a short answer's 1 and a long one's 2
        step_tokens = min(batch * totals.max(), batch * totals.mean() + 2 * batch**0.5 * totals.std())
        device, parallel = next(iter(self.devices)), model.settings.parallel or "ddp"
        self._is_loaded = model.device.type != "meta"
        self.workload = Workload(
            sizes=sizes,
            device=device,
            dtype=model.dtype,
            longest=int(max(*map(max, sample), getattr(self.examples, "longest", 0)) * self.copies),
            step_tokens=int(step_tokens * self.copies),
            token_budget=self.settings.token_budget,
            quantized=bool(model.settings.quantize),
            parallel=parallel,
            processes=process_count(),
            tp_size=(model.settings.tp_size or process_count()) if parallel == "tp" else 1,
            is_supervised=isinstance(self.objective, Supervised),
            program=psutil.Process().memory_info().rss if device.type == "cpu" else CUDA_CONTEXT,
        )

    def fit(self, recorded: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, float]]:
        device, share = min(self.devices.items(), key=lambda pair: free_memory(pair[0]) / pair[1])  # it fills first
        free, workload = free_memory(device) / share, self.workload
        taken = workload.program + workload.parts()["weights"] * self._is_loaded
        choices = workload.choices(self.settings.given(), recorded)
        chosen = choices[max(gather(first_fitting(choices, taken + USABLE * free)))]
        room = f"{size_text(free * share)} is free on {device}, beside the {size_text(taken * share)} that it has"
        if len(choices) > 1:
            flags = f"--token-budget {chosen.token_budget} and --{'' if chosen.checkpointing else 'no-'}checkpointing"
            log.info(f"Taking {flags}, for about {size_text(chosen.total)} of memory. {room}.")
        if chosen.total > taken + free and not (self._is_loaded or self.settings.skip_memory_check):
            own = f", {size_text(chosen.total * share)} of it on {device}" if share < 1 else ""
            problem = (
                f"This run needs about {size_text(chosen.total)} of memory{own}, and {room}. "
                f"{_advice(chosen, taken + free)} --skip-memory-check starts it anyway."
            )
            if not self.settings.dry_run:
                raise LoraKitError(problem)
            log.warning(problem)
        return {"token_budget": chosen.token_budget, "checkpointing": chosen.checkpointing}, chosen.parts()


def _advice(workload: Workload, room: float) -> str:
    remedies: dict[str, dict[str, Any]] = {
        "--checkpointing": {"checkpointing": True},
        f"--token-budget {workload.longest}": {"token_budget": workload.longest},
        "--dtype bf16": {"dtype": torch.bfloat16},
        "--quantize nf4": {"quantized": workload.parallel == "ddp" and not workload.sizes.is_full},
        "--max-length 512 --token-budget 512": {"longest": min(workload.longest, 512), "token_budget": 512},
    }
    taken: list[str] = []
    for name, change in remedies.items():
        if (candidate := workload.replace(**change)).total < workload.total:
            taken, workload = [*taken, name], candidate
        if workload.total <= room:
            return f"With {' '.join(taken)} it would need about {size_text(workload.total)}."
    how = "--device-map auto" if workload.sizes.needs_whole_layers else "--parallel fsdp"
    more = f"split it over more devices with {how}" if workload.parallel == "ddp" else "take more devices"
    return f"No option makes it fit: use a smaller model, or {more}. `lora-kit plan` says how many."
