"""Writes an adapter's folder, or refuses to write one that would mislead."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from lora_kit.adapters.layout import AdapterLayout
from lora_kit.adapters.live import Adapters
from lora_kit.adapters.names import PREFIX
from lora_kit.adapters.peft_config import to_peft_config
from lora_kit.adapters.record import RECORD, AdapterRecord, checksum
from lora_kit.adapters.stored import CONFIG, WEIGHTS
from lora_kit.common import LoraKitError, name_some, write_json
from lora_kit.common.devices import dtype_name
from lora_kit.network.targets import TargetMap
from lora_kit.sources.folder import open_safetensors

FILES = (CONFIG, RECORD, WEIGHTS)


def export(adapters: Adapters, name: str, dtype: str | None) -> tuple[AdapterLayout, dict[str, Tensor]]:
    """The layout as it is now, with any sharing done by hand, and a copy of each tensor on the CPU."""
    layout, live = adapters.layouts[name], adapters.tensors(name)
    keys: dict[int, list[str]] = {}
    for key, tensor in live.items():
        keys.setdefault(id(tensor), []).append(key)
    shared = tuple(tuple(group) for group in keys.values() if len(group) > 1)
    if parted := [group[0] for group in layout.shared if len({id(live[key]) for key in group}) > 1]:
        raise LoraKitError(f"{name_some(parted)} should be shared, but no longer is. Tie it again before saving.")
    layout = layout.model_copy(update={"shared": shared})
    layout.check(adapters.targets)
    if odd := [key for key, (shape, _) in layout.tensors(adapters.targets).items() if live[key].shape != shape]:
        raise LoraKitError(f"The shape of {name_some(odd)} was changed. Add a new adapter with the rank that you want.")
    tensors = {
        key: tensor.detach().to("cpu", getattr(torch, dtype) if dtype else tensor.dtype, copy=True).contiguous()
        for key, tensor in live.items()
    }
    if bad := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise LoraKitError(
            f"The adapter was not saved: {name_some(bad, 3)} is not finite in {dtype_name(tensors[bad[0]].dtype)}. "
            "Go back to an earlier checkpoint with a lower learning rate, or save in a wider dtype."
        )
    return layout, tensors


def check_nothing_is_left_out(adapters: Adapters, name: str) -> None:
    owned = {other: {id(p) for p in adapters.parameters(other).values()} for other in adapters.layouts}
    if joined := [other for other in owned if other != name and owned[other] & owned[name]]:
        raise LoraKitError(f"The adapters '{name}' and '{joined[0]}' share a parameter. Give each its own copy.")
    everyones = set().union(*owned.values())
    if strays := [key for key, p in adapters.module.named_parameters() if p.requires_grad and id(p) not in everyones]:
        raise LoraKitError(
            f"The adapter cannot be saved: {name_some(strays, 3)} is trainable but no part of it, and would be lost. "
            "Freeze it, or add the adapter with its module in modules_to_save."
        )


def write_adapter(
    folder: Path, targets: TargetMap, record: AdapterRecord, tensors: dict[str, Tensor], tokenizer: Sequence[Path]
) -> None:
    """Fill a new folder, and read the weights back to check them."""
    assert record.adapter and record.base
    rows = set(map(record.adapter.rows_key, record.adapter.token_rows))
    tied_rows = {key for group in record.adapter.shared for key in group[1:] if key in rows}  # PEFT saves them once
    tensors = {key: tensor for key, tensor in tensors.items() if key not in tied_rows}
    both = tensors if record.adapter.full else targets.with_twins(tensors)
    tensors = {key: tensor if key in tensors else tensor.clone() for key, tensor in both.items()}  # no shared storage
    save_file({PREFIX + key: tensor for key, tensor in tensors.items()}, folder / WEIGHTS, metadata={"format": "pt"})
    written = open_safetensors(folder / WEIGHTS)
    if not all(torch.equal(written.get_tensor(PREFIX + key), tensor) for key, tensor in tensors.items()):
        raise OSError("the weights read back differ from those written")
    write_json(folder / CONFIG, to_peft_config(record.adapter, targets, record.base.source, record.base.revision))
    (folder / WEIGHTS).chmod((folder / CONFIG).stat().st_mode)  # safetensors makes its files private
    for file in tokenizer:
        shutil.copyfile(file, folder / file.name)
    size = targets.vocabulary_size if targets.is_resized else None
    record.model_copy(update={"checksum": checksum(folder / WEIGHTS), "vocabulary_size": size}).write(folder)
