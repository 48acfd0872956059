"""How the processes divide a model and its work."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from lora_kit.common import LoraKitError, ranks
from lora_kit.processes import collectives
from lora_kit.settings import ModelSettings

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class ParallelDims:
    """`dp_size` replicas take different examples. Each is `tp_size` consecutive processes that take the same ones."""

    mode: str
    tp_size: int

    @classmethod
    def of(cls, settings: ModelSettings) -> ParallelDims:
        count, mode = ranks.process_count(), settings.parallel or "ddp"
        tp_size = (settings.tp_size or count) if mode == "tp" else 1
        if settings.tp_size and mode != "tp":
            raise LoraKitError("--tp-size is for --parallel tp. Add that, or leave it out.")
        if mode != "ddp" and not ranks.is_launched():
            raise LoraKitError(
                f"--parallel {mode} needs several processes. Start them with: torchrun --nproc-per-node N -m lora_kit"
                + f", or under srun set {ranks.SRUN}=join" * bool(ranks.separate_tasks())
            )
        if count % tp_size:
            raise LoraKitError(f"--tp-size {tp_size} does not divide the {count} processes. Choose one that does.")
        if count > 1 and settings.device_map:
            raise LoraKitError("Each of several processes takes one device. Use --parallel fsdp, not --device-map.")
        if mode != "ddp" and settings.quantize:
            raise LoraKitError(f"--parallel {mode} cannot split 4-bit weights. Leave out --quantize, or use ddp.")
        return cls(mode if mode == "fsdp" and count > 1 else "tp" if tp_size > 1 else "ddp", tp_size)

    @property
    def dp_size(self) -> int:
        return ranks.process_count() // self.tp_size

    @property
    def dp_rank(self) -> int:
        return ranks.rank() // self.tp_size

    @property
    def shards(self) -> int:
        """Into how many parts the base is split."""
        return self.dp_size if self.mode == "fsdp" else self.tp_size

    def mesh(self, device: torch.device) -> DeviceMesh:
        """With the dimensions `data` and `tensor`."""
        return _mesh(device, self.dp_size, self.tp_size)

    def passes(self, lengths: Sequence[int], group: Callable[[Sequence[int]], list[list[int]]]) -> list[list[int]]:
        """This process's passes, of sequences dealt out so that each replica has about as many tokens."""
        shares: list[list[int]] = [[] for _ in range(self.dp_size)]
        loads = [0] * self.dp_size
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            lightest = loads.index(min(loads))
            shares[lightest].append(index)
            loads[lightest] += lengths[index]

        def passes_of(share: list[int]) -> list[list[int]]:
            return [[share[at] for at in members] for members in group([lengths[index] for index in share])]

        own = passes_of(shares[self.dp_rank])
        if self.mode == "fsdp":  # each pass gathers the weights from all
            own += [[]] * (max(len(passes_of(share)) for share in shares) - len(own))
        return own

    def gather(self, value: collectives.Value) -> list[collectives.Value]:
        """Each replica's value."""
        return collectives.gather(value)[:: self.tp_size]

    def total(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The sum over the replicas."""
        if self.dp_size == 1:
            return tensor
        summed = tensor.to(device, copy=True)
        dist.all_reduce(summed, group=self.mesh(device).get_group("data"))
        return summed.to(tensor.device)

    def reduce_gradients(self, gradients: Sequence[Tensor]) -> None:
        """Sum over the replicas and average within each, in place and in one message."""
        if ranks.process_count() == 1:
            return
        self.mesh(gradients[0].device)
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat)
        for gradient, part in zip(
            gradients, flat.div_(self.tp_size).split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(part.view_as(gradient))


@functools.cache
def _mesh(device: torch.device, dp_size: int, tp_size: int) -> DeviceMesh:
    from torch.distributed.device_mesh import init_device_mesh

    if device.type not in ("cpu", "cuda"):
        raise LoraKitError(f"Several processes need CUDA devices or CPUs, not {device.type}. Run one process.")
    collectives.join()
    return init_device_mesh(device.type, (dp_size, tp_size), mesh_dim_names=("data", "tensor"))
