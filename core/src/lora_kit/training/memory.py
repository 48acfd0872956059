"""Estimates a run's peak memory from a model's structure."""

import collections
import math
from dataclasses import dataclass

import numpy as np
import psutil
import torch

from lora_kit.adapters import AdapterLayout
from lora_kit.data.store import ExampleStore
from lora_kit.layers import Experts, RMSNorm, Shape
from lora_kit.layers.attention_calls import GATHERED_KEYS, SMALLEST_BLOCK
from lora_kit.layers.loss import chunk_rows
from lora_kit.layers.nf4 import BYTES_PER_WEIGHT
from lora_kit.network.network import Network
from lora_kit.network.placement import can_split_head
from lora_kit.objectives import Supervised
from lora_kit.training.run_data import Joined
from lora_kit.training.spec import RunSpec

_CUDA_CONTEXT = 600 << 20


@dataclass(frozen=True)
class Workload:
    """What decides a run's memory."""

    network: Network
    layout: AdapterLayout
    device: torch.device
    dtype: torch.dtype
    quantized: bool
    checkpointing: bool
    token_budget: int
    longest: int  # tokens in one sequence
    step_tokens: int  # in a large step
    splits_head: bool = False

    @classmethod
    def of(cls, spec: RunSpec) -> "Workload":
        count = len(spec.examples)
        sample = [spec.objective.lengths(spec.examples[index]) for index in range(0, count, max(1, count // 2000))]
        longest = max(map(max, sample))
        for part in spec.examples.parts if isinstance(spec.examples, Joined) else [spec.examples]:
            if isinstance(part, ExampleStore):
                longest = max(longest, int(part.lengths()[0].max()))
        totals, batch = np.array([sum(lengths) for lengths in sample]), spec.settings.batch_size
        step_tokens = min(batch * totals.max(), batch * totals.mean() + 2 * batch**0.5 * totals.std())
        copies = 1.5 if spec.parts.network.has_blocks else 1  # between a short answer's 1 and a long one's 2
        source = spec.model_spec or spec.model
        return cls(
            network=spec.parts.network,
            layout=spec.layout,
            device=spec.model_spec.devices[0] if spec.model_spec else spec.model.device,
            dtype=source.dtype,
            quantized=bool(source.settings.quantize),
            checkpointing=spec.settings.checkpointing,
            token_budget=spec.settings.token_budget,
            longest=int(longest * copies),
            step_tokens=int(step_tokens * copies),
            splits_head=isinstance(spec.objective, Supervised)
            and can_split_head(spec.parts.network, spec.layout.changed_modules),
        )

    @property
    def pass_tokens(self) -> int:
        return max(self.longest, min(self.token_budget, self.step_tokens // self.network.dims.dp_size))

    def parts(self) -> dict[str, float]:
        """Bytes, by what they hold."""
        adapter = self.layout.parameter_count(self.network.targets)
        return {
            "program": psutil.Process().memory_info().rss if self.device.type == "cpu" else _CUDA_CONTEXT,
            "weights": self._weights(),
            "adapter and optimiser": 4 * adapter * 4,  # weights, gradients and two moments
            "activations": self._activations() + self._temporaries(),
        }

    def _weights(self) -> float:
        targets, repeats = self.network.targets, self.network.targets.repeats
        matrices, dims = {f"{target.path}.weight" for target in targets.modules.values()}, self.network.dims
        total = sum(
            torch.Size(s).numel() for name, s in targets.parameter_shapes.items() if name not in matrices | repeats
        )
        size: float = total * self.dtype.itemsize
        blocks: dict[object, float] = collections.defaultdict(float)
        for target in targets.modules.values():
            if f"{target.name}.weight" not in repeats:
                shrinks = self.quantized and target.layer is not None
                whole = target.count * math.prod(target.shape) * (BYTES_PER_WEIGHT if shrinks else self.dtype.itemsize)
                is_split = f"{target.path}.weight" in targets.split or (
                    self.splits_head and target.name == targets.head
                )
                size += whole / dims.shards if is_split else whole
                blocks[target.stack, target.layer] += whole * (target.layer is not None)
        # FSDP runs one block while it gathers the next, which arrives in a buffer of its own.
        return size + (2 * max(blocks.values()) if dims.mode == "fsdp" else 0)

    def _activations(self) -> float:
        network = self.network
        blocks = [self._kept_per_token(block) for block in network.targets.blocks] or [0.0]
        # The backward pass through one block needs about twice again what that block kept.
        kept = (len(blocks) * network.width + max(blocks) if self.checkpointing else sum(blocks)) + 2 * max(blocks)
        logits = (
            min(chunk_rows(network.targets.vocabulary_size, self.device), self.pass_tokens)
            * network.targets.vocabulary_size
        )
        return kept * self.pass_tokens * self.dtype.itemsize + 3 * 4 * logits

    def _temporaries(self) -> float:
        """Bytes that one step of a layer needs only while it runs: the largest of several kinds."""
        network, size = self.network, self.dtype.itemsize
        targets = [target for target in network.targets.modules.values() if target.layer is not None]
        stacks: dict[str, int] = collections.Counter()
        for target in targets:
            stacks[target.path] += target.count * math.prod(target.shape)
        kinds = [0.0]
        if self.quantized and self.device.type != "cpu":  # which dequantises small tiles
            kinds.append(max(stacks.values(), default=0) * size)
        if self.layout.dora:  # the weight, the update and their sum in float32, for a norm
            kinds.append(3 * 4 * max(math.prod(module.shape) for module in self.layout.modules.values()))
        if network.has_blocks and isinstance(shape := getattr(network.module, "shape", None), Shape):
            kinds.append(self._block_attention(shape))
        return max(kinds)

    def _block_attention(self, shape: Shape) -> float:
        """Bytes, where each block of a short example gets a copy of its keys."""
        block, size = self.network.block_size, self.dtype.itemsize
        keys = min(self.pass_tokens * self.longest / 2 / block, GATHERED_KEYS)
        copies = 2 * keys * shape.key_heads * shape.head_size * (2 * size + 4)  # with their gradients
        if self.device.type != "cuda" or block < SMALLEST_BLOCK:
            return copies
        # flash-attn's backward pass: float32 sums with 128 spare queries a block, and key gradients for every head.
        queries = self.pass_tokens * (1 + 128 / block)
        return copies + (4 * queries + 2 * keys * size) * shape.heads * shape.head_size

    def _kept_per_token(self, block: str) -> float:
        """Values that a block stores for the backward pass."""
        network = self.network
        targets = [
            target
            for target in network.targets.modules.values()
            if target.path.startswith(f"{block}.") and not target.expert
        ]
        adapted = [self.layout.modules[target.name] for target in targets if target.name in self.layout.modules]
        # DoRA takes PEFT's path, which keeps each input and two outputs in float32.
        dora = sum(2 * each.shape[0] + each.shape[1] for each in adapted) * 4 / self.dtype.itemsize * self.layout.dora
        if not network.is_packed:  # every projection's input and output, and the steps between them
            return dora + 1.2 * sum(min(target.shape) + max(target.shape) / network.dims.tp_size for target in targets)
        modules = list(network.module.get_submodule(block).modules())
        per_token = max((each.per_token for each in modules if isinstance(each, Experts)), default=0)
        norms = sum(isinstance(each, RMSNorm) and len(each.weight) == network.width for each in modules)
        kept = 0.0
        for target in targets:
            outputs, inputs = target.shape
            if target.kind == "expert":
                kept += per_token * (min(target.shape) * 2 / 3 + inputs * (target.name in self.layout.modules))
            elif "down" not in target.roles:
                kept += inputs if "output" in target.roles else outputs
        return dora + max(2, norms) * network.width + kept / network.dims.tp_size
