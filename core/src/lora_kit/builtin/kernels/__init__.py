"""Faster ways to compute: attention kernels, fused steps, Triton, CUDA graphs and packed weights."""

from lora_kit.plugin import hookimpl


@hookimpl
def kernels() -> list[str]:
    return [f"{__name__}.choosing:FastKernels"]
