"""Gives a loaded model the kernels that work on its device."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lora_kit.builtin.kernels import attention, fused, grouped, onednn, report
from lora_kit.builtin.kernels.capture import CudaCapture
from lora_kit.builtin.kernels.graphs import Graphs, Replays
from lora_kit.builtin.kernels.nf4 import try_fused_nf4
from lora_kit.commands import log
from lora_kit.layers import Experts, GroupedKernel, Kernels, NF4Weight, PackedModel, Pass
from lora_kit.processes import process_count

_SWAPPED_ROWS = 64  # beyond these, swapping roles with the weight gains nothing


class FastKernels(Kernels):
    def __init__(self, model: Any, device: torch.device) -> None:
        settings, parameters = (
            model.settings,
            [each for _, each in model.module.named_parameters(remove_duplicate=False)],
        )
        is_wanted = settings.kernels == "auto" and is_gpu(device)
        self.names: list[str] = []
        self.swaps = settings.kernels == "auto" and device.type == "cpu" and not settings.compile
        uses = collections.Counter(map(id, parameters))
        tied = [each for each in parameters if uses[id(each)] > 1]
        self.packed = onednn.PackedWeights(model.dtype, tied) if self.swaps else None
        self.fuses_nf4 = bool(is_wanted and settings.quantize) and self._takes(
            "fused NF4 products", try_fused_nf4(device, model.dtype)
        )
        is_whole = settings.parallel in (None, "ddp") or process_count() == 1
        can_replay = is_wanted and is_whole and len({each.device for each in parameters}) == 1
        has_experts = any(isinstance(each, Experts) for each in model.module.modules())
        self.replays = Replays(CudaCapture(device) if can_replay else None, model.device, has_experts)
        if not isinstance(model.module, PackedModel):
            for block in {each.block for each in model.targets.values() if each.block and settings.compile}:
                model.module.get_submodule(block).compile(dynamic=True)
            return
        if is_wanted:
            log.info("Trying this GPU's kernels. The first time, building them can take a minute.")
        if settings.compile or is_wanted:
            problem = None if settings.compile else fused.try_steps(fused.compiled(), device, model.dtype)
            self.steps = fused.compiled() if self._takes("fused kernels", problem) else self.steps
        if is_wanted and has_experts:
            self._choose_grouped(device, model.dtype, bool(settings.quantize))

    @classmethod
    def choose_attention(cls, wanted: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
        return attention.choose_kernel(wanted, device, dtype, head_size)

    @classmethod
    def attention(cls, name: str) -> Callable[..., Tensor]:
        return attention.load_kernel(name)

    @classmethod
    def trials(cls, device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
        return report.try_all(device, dtype)

    @property
    def version(self) -> int:  # type: ignore[override]
        return self.packed.version if self.packed else -1

    def products(
        self, weights: Sequence[Tensor | NF4Weight], biases: Sequence[Tensor | None], dtype: torch.dtype
    ) -> Callable[[Tensor], Sequence[Tensor]]:
        dense = [weight for weight in weights if isinstance(weight, Tensor) and weight.dtype == dtype]
        joined = self.packed.product(dense, biases) if self.packed and len(dense) == len(weights) else None
        return joined or super().products(weights, biases, dtype)

    def product(
        self, weight: Tensor | NF4Weight, bias: Tensor | None, dtype: torch.dtype
    ) -> Callable[[Tensor], Tensor]:
        plain = super().product(weight, bias, dtype)
        if isinstance(weight, NF4Weight):
            is_fused = self.fuses_nf4 and weight.shape[1] % weight.block == 0
            return functools.partial(weight.multiply, bias=bias) if is_fused else plain
        can_swap = self.swaps and weight.is_cpu and weight.dtype == dtype == torch.float32
        if not can_swap or not (swapped := onednn.swapped_product(weight, bias)):
            return plain
        return lambda x: swapped(x) if 1 < x.shape[0] <= _SWAPPED_ROWS else plain(x)

    def before_pass(self, tokens: int) -> None:
        if self.packed:
            self.packed.count_pass(tokens)

    def before_training(self) -> None:
        self.packed = None

    def replayer(self) -> Callable[[Pass], Tensor]:
        return Graphs(self.replays)

    def _choose_grouped(self, device: torch.device, dtype: torch.dtype, quantized: bool) -> None:
        is_native = grouped.has_native_kernel(device, dtype)
        if (quantized or not is_native) and _passes(
            "Triton's grouped products", grouped.try_triton(device, dtype, quantized)
        ):
            self.grouped = _triton_if_faster(device, dtype, quantized)
        self.names += [] if self.grouped == grouped.TORCH else ["Triton for the experts"]
        if not is_native and self.grouped.product is grouped.TORCH.product:  # which waits for the device
            self.replays.capture = None

    def _takes(self, name: str, problem: str | None) -> bool:
        self.names += [name] * (not problem)
        return _passes(name[0].upper() + name[1:], problem)


def _triton_if_faster(device: torch.device, dtype: torch.dtype, quantized: bool) -> GroupedKernel:
    """Where its product is the slower, Triton still spares dequantising the experts that no token chose."""
    kernel, usual = grouped.triton_kernel(device, dtype), grouped.TORCH
    if kernel.product is usual.product or grouped.is_faster(kernel, device, dtype):
        return kernel
    log.info("Triton's product for experts is slower than PyTorch's on this GPU, so it is not used.")
    return kernel._replace(product=usual.product) if quantized else usual


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _passes(what: str, problem: str | None) -> bool:
    if problem:
        log.warning(f"{what} are not used, which is slower: {problem}. --kernels plain does not try them.")
    return not problem
