"""Gives a loaded model the fused and grouped kernels that work on its GPU."""

import torch

from lora_kit.common import log
from lora_kit.layers import elementwise, grouped_products, onednn
from lora_kit.layers.experts import GroupedLinear
from lora_kit.layers.few_rows import try_fused_nf4
from lora_kit.network.capture import CudaCapture
from lora_kit.network.network import Network
from lora_kit.settings import ModelSettings


def choose_kernels(network: Network, settings: ModelSettings, device: torch.device) -> list[str]:
    """Returns what to announce."""
    dtype, chosen = network.dtype, []
    is_wanted = settings.kernels == "auto" and is_gpu(device)
    if settings.kernels == "auto" and device.type == "cpu" and not settings.compile:
        tied = [
            parameter for name, parameter in network.module.named_parameters() if len(network.targets.tied_to(name)) > 1
        ]
        network.few_rows.packed, network.few_rows.swaps = onednn.PackedWeights(dtype, tied), True
    if is_wanted and settings.quantize and _passes("Fused NF4 products", try_fused_nf4(device, dtype)):
        network.few_rows.fuses_nf4 = True
        chosen.append("fused NF4 products")
    is_on_one_device = len({each.device for each in network.module.parameters()}) == 1 and not network.targets.split
    network.capture = CudaCapture(device) if is_wanted and is_on_one_device else None
    if not network.is_packed:
        for block in network.targets.blocks if settings.compile else ():
            network.module.get_submodule(block).compile(dynamic=True)
        return chosen
    if is_wanted:
        log.info("Trying this GPU's kernels. The first time, building them can take a minute.")
    if settings.compile or (is_wanted and _passes("Fused kernels", try_fused(device, dtype))):
        network.kernels = elementwise.compiled()
        chosen.append("fused kernels")
    if is_wanted and (stacks := [each for each in network.module.modules() if isinstance(each, GroupedLinear)]):
        kernel, is_native = grouped_products.TORCH, grouped_products.has_native_kernel(device, dtype)
        is_quantized = bool(settings.quantize)
        if (is_quantized or not is_native) and _passes(
            "Triton's grouped products", try_triton(device, dtype, is_quantized)
        ):
            kernel = triton_if_faster(device, dtype, is_quantized)
        for stack in stacks:
            stack.kernel = kernel
        chosen += [] if kernel == grouped_products.TORCH else ["Triton for the experts"]
        if not is_native and kernel.product is grouped_products.TORCH.product:  # which waits for the device
            network.capture = None
    return chosen


def triton_if_faster(device: torch.device, dtype: torch.dtype, quantized: bool) -> grouped_products.GroupedKernel:
    """Where its product is the slower, Triton still spares dequantising the experts that no token chose."""
    kernel, usual = grouped_products.triton_kernel(device, dtype), grouped_products.TORCH
    if kernel.product is usual.product or grouped_products.is_faster(kernel, device, dtype):
        return kernel
    log.info("Triton's product for experts is slower than PyTorch's on this GPU, so it is not used.")
    return kernel._replace(product=usual.product) if quantized else usual


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def try_fused(device: torch.device, dtype: torch.dtype) -> str | None:
    return elementwise.try_kernels(elementwise.compiled(), device, dtype)


def try_triton(device: torch.device, dtype: torch.dtype, quantized: bool) -> str | None:
    try:
        kernel = grouped_products.triton_kernel(device, dtype)
    except ImportError as error:
        return f"Triton is not installed ({error})"
    return grouped_products.try_kernel(kernel, device, dtype, quantized)


def _passes(what: str, problem: str | None) -> bool:
    if problem:
        log.warning(f"{what} are not used, which is slower: {problem}. --kernels plain does not try them.")
    return not problem
