"""Estimates a run's peak memory from a model's structure, and stops a run that clearly cannot fit."""

import collections
import math
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import psutil
import torch

from lora_kit.adapters import Layout
from lora_kit.common import LoraKitError, size_text
from lora_kit.common.devices import free_memory
from lora_kit.data.store import ExampleStore
from lora_kit.layers import Experts
from lora_kit.layers.loss import chunk_rows
from lora_kit.layers.nf4 import BYTES_PER_WEIGHT
from lora_kit.model import Model
from lora_kit.training.spec import RunSpec

_CUDA_CONTEXT = 600 << 20
_ESTIMATE_ERROR = 0.1  # a run is stopped only if it would not fit even so


@dataclass(frozen=True)
class Workload:
    """What decides a run's memory."""

    meta_model: Model
    layout: Layout
    device: torch.device
    dtype: torch.dtype
    quantized: bool
    checkpointing: bool
    token_budget: int
    longest: int  # tokens in one sequence
    step_tokens: int  # in a large step

    @classmethod
    def of(cls, spec: RunSpec) -> "Workload":
        count = len(spec.examples)
        sample = [spec.objective.lengths(spec.examples[index]) for index in range(0, count, max(1, count // 2000))]
        longest = max(map(max, sample))
        if isinstance(spec.examples, ExampleStore):
            longest = int(spec.examples.lengths()[0].max())
        totals, batch = np.array([sum(lengths) for lengths in sample]), spec.settings.batch_size
        step_tokens = min(batch * totals.max(), batch * totals.mean() + 2 * batch**0.5 * totals.std())
        has_blocks = spec.model.backbone.has_blocks and spec.model.pattern != "full"
        copies = 1.5 if has_blocks else 1  # between a short answer's 1 and a long one's 2
        source = spec.model_spec or spec.model
        return cls(
            meta_model=spec.model,
            layout=spec.layout,
            device=spec.model_spec.devices[0] if spec.model_spec else spec.model.device,
            dtype=source.dtype,
            quantized=bool(source.settings.quantize),
            checkpointing=spec.settings.checkpointing,
            token_budget=spec.settings.token_budget,
            longest=int(longest * copies),
            step_tokens=int(step_tokens * copies),
        )

    @property
    def pass_tokens(self) -> int:
        return max(self.longest, min(self.token_budget, self.step_tokens // self.meta_model._dims.dp_size))

    def parts(self) -> dict[str, float]:
        """Bytes, by what they hold."""
        adapter = self.layout.parameter_count(self.meta_model._sites)
        return {
            "program": psutil.Process().memory_info().rss if self.device.type == "cpu" else _CUDA_CONTEXT,
            "weights": self._weights(),
            "adapter and optimiser": 4 * adapter * 4,  # weights, gradients and two moments
            "activations": self._activations(),
        }

    def _weights(self) -> float:
        sites, repeats = self.meta_model._sites, self.meta_model._sites.repeats
        matrices, dims = {f"{site.path}.weight" for site in sites.sites.values()}, self.meta_model._dims
        total = sum(
            torch.Size(s).numel() for name, s in sites.parameter_shapes.items() if name not in matrices | repeats
        )
        size: float = total * self.dtype.itemsize
        blocks: dict[object, float] = collections.defaultdict(float)
        for site in sites.sites.values():
            if f"{site.name}.weight" not in repeats:
                shrinks = self.quantized and site.layer is not None
                whole = site.count * math.prod(site.shape) * (BYTES_PER_WEIGHT if shrinks else self.dtype.itemsize)
                size += whole / dims.shards if f"{site.path}.weight" in sites.split else whole
                blocks[site.stack, site.layer] += whole * (site.layer is not None)
        # FSDP runs one block while it gathers the next, which arrives in a buffer of its own.
        return size + (2 * max(blocks.values()) if dims.mode == "fsdp" else 0)

    def _activations(self) -> float:
        model = self.meta_model
        blocks = [self._kept_per_token(block) for block in model._sites.blocks] or [0.0]
        # The backward pass through one block needs about twice again what that block kept.
        kept = (len(blocks) * model.width + max(blocks) if self.checkpointing else sum(blocks)) + 2 * max(blocks)
        logits = min(chunk_rows(model.vocabulary_size, self.device), self.pass_tokens) * model.vocabulary_size
        return kept * self.pass_tokens * self.dtype.itemsize + 3 * 4 * logits

    def _kept_per_token(self, block: str) -> float:
        """Values that a block stores for the backward pass."""
        model = self.meta_model
        sites = [site for site in model._sites.sites.values() if site.path.startswith(f"{block}.") and not site.expert]
        if model._mask_format != "packed":  # every projection's input and output, and the steps between them
            return 1.2 * sum(min(site.shape) + max(site.shape) / model._dims.tp_size for site in sites)
        per_token = max(
            (m.per_token for m in model.module.get_submodule(block).modules() if isinstance(m, Experts)), default=0
        )
        kept = 0.0
        for site in sites:
            outputs, inputs = site.shape
            if site.kind == "expert":
                kept += per_token * (min(site.shape) * 2 / 3 + inputs * (site.name in self.layout.modules))
            elif "down" not in site.roles:
                kept += inputs if "output" in site.roles else outputs
        return 2 * model.width + kept / model._dims.tp_size


def check_fit(workload: Workload, devices: Sequence[torch.device]) -> None:
    free = sum(free_memory(device) for device in devices)

    def needs(candidate: Workload) -> float:
        parts = candidate.parts()
        return sum(parts.values()) - parts["program"]  # which is there already

    if needs(workload) * (1 - _ESTIMATE_ERROR) <= free:
        return
    remedies: dict[str, dict] = {
        "--checkpointing": {"checkpointing": True},
        f"--token-budget {workload.longest}": {"token_budget": workload.longest},
        "--dtype bf16": {"dtype": torch.bfloat16},
        "--quantize nf4": {"quantized": True},
        "--max-length 512 --token-budget 512": {"longest": min(workload.longest, 512), "token_budget": 512},
    }
    if workload.meta_model._sites.split:
        del remedies["--quantize nf4"]
    advice = "No option makes it fit: use a smaller model, or split it over more devices with --parallel fsdp."
    taken: list[str] = []
    remedied = workload
    for name, change in remedies.items():
        if needs(candidate := dataclasses.replace(remedied, **change)) < needs(remedied):
            taken, remedied = [*taken, name], candidate
        if needs(remedied) <= free:
            advice = f"With {' '.join(taken)} it would need about {size_text(needs(remedied))}."
            break
    raise LoraKitError(
        f"This run needs about {size_text(needs(workload))} of memory, and {size_text(free)} is free on "
        f"{', '.join(map(str, devices))}. {advice} --skip-memory-check starts it anyway."
    )
