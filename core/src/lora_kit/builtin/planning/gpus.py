"""The GPUs that `plan` knows, and its options."""

import re
from typing import NamedTuple

from pydantic import ConfigDict, Field

from lora_kit.commands import LoraKitError, Settings, suggest


class GPU(NamedTuple):
    name: str
    gib: float  # that a program can use
    teraflops: float  # the maker's peak in 16 bits, with dense matrices and float32 sums
    has_bfloat16: bool = True

    @property
    def memory(self) -> float:
        return self.gib * 2**30


# Where a name stands for several, the smallest comes first.
GPUS = (
    GPU("T4", 14.7, 65, has_bfloat16=False),
    GPU("V100-16GB", 15.7, 125, has_bfloat16=False),
    GPU("V100-32GB", 31.7, 125, has_bfloat16=False),
    GPU("L4", 22.0, 121),
    GPU("A10G", 22.0, 70),
    GPU("A10", 22.0, 125),
    GPU("RTX-3090", 23.6, 71),
    GPU("RTX-4090", 23.6, 165),
    GPU("RTX-5090", 31.3, 209),
    GPU("RTX-A6000", 47.4, 155),
    GPU("A40", 44.4, 150),
    GPU("L40S", 44.4, 362),
    GPU("A100-40GB", 39.4, 312),
    GPU("A100-80GB", 79.1, 312),
    GPU("H100-80GB", 79.1, 989),
    GPU("H100-PCIe", 79.1, 756),
    GPU("H200", 139.8, 989),
    GPU("B200", 178.3, 2250),
    GPU("MI300X", 191.9, 1307),
)
_USUAL = next(gpu for gpu in GPUS if gpu.name == "A100-40GB")  # whose speed is taken for a bare size
_SIZE = re.compile(r"(?:\dg\.)?(\d{1,4}(?:\.\d+)?)gi?b?|(\d{1,3}(?:\.\d+)?)")  # 24gb, MIG's 1g.10gb, or 80


class GPUSettings(Settings):
    """The GPUs to plan for."""

    model_config = ConfigDict(title="Hardware", coerce_numbers_to_str=True)

    gpu: str = Field(description="A GPU's name, such as T4, A100-80GB or H100, or its memory, such as 24GB.")
    gpus: int = Field(default=1, ge=1, le=2**16, description="How many of them.")


def find_gpu(typed: str) -> GPU:
    """By a name as people or nvidia-smi write it. A size in GB is as cards are sold, and so counts in GiB."""
    words = _words(typed)
    size = next((match for word in words if (match := _SIZE.fullmatch(word))), None)
    named = [gpu for gpu in GPUS if _words(gpu.name)[0] in words]
    gib = float(size[1] or size[2]) if size else 0
    alike = [gpu for gpu in named if not gib or 0.9 * gib < gpu.gib <= gib]
    if alike:
        return [alike[0], *(gpu for gpu in alike if set(words).issuperset(_words(gpu.name)))][-1]
    if size and gib and ((named and size[1]) or len(words) == 1):  # such as a slice of a larger one
        return (named or [_USUAL])[0]._replace(name=f"GPU of {gib:g} GiB", gib=gib)
    names = [gpu.name for gpu in GPUS]
    raise LoraKitError(
        f"The GPU '{typed[:60]}' is unknown.{suggest(typed.upper(), names)} Give its memory, such as 24GB, or one of: "
        f"{', '.join(names)}.",
        option="gpu",
    )


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9.]+", re.sub(r"rtx|(?<=\d) (?=gi?b)", "", name.lower()))
