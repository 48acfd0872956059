"""A checkpoint in the Hub's layout: config.json and single or sharded safetensors."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from lora_kit.common import LoraKitError, name_some, read_json
from lora_kit.sources.hub import Repository
from lora_kit.sources.source import Source, TensorInfo

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def open_safetensors(path: Path) -> Any:
    try:
        # Read rather than mapped: mapped pages would stay resident, and follow later changes to the file.
        return safe_open(path, framework="pt", backend="pread")
    except (OSError, SafetensorError) as error:
        raise LoraKitError(f"Cannot read {path}: {error}. Restore the file or download it again.") from error


def read_model_config(name: str | None) -> dict[str, Any]:
    """What --model-config names: a file, or a folder that holds one."""
    if name is None:
        return {}
    path = Path(name).expanduser()
    if not (path := path / CONFIG if path.is_dir() else path).exists():
        raise LoraKitError(f"There is no file {path}. Give --model-config a {CONFIG}.")
    return read_json(path)


def _read_weight_map(index: Path) -> dict[str, str]:
    listed = read_json(index).get("weight_map")
    if not (isinstance(listed, dict) and listed and all(isinstance(file, str) for file in listed.values())):
        raise LoraKitError(
            f"The weight_map in {index} should give a file name for each tensor. Download the model again."
        )
    return listed


class FolderSource(Source):
    folder: Path

    def __init__(self, repository: Repository, given_config: Mapping[str, Any]) -> None:
        self._repository = repository
        self.name, self.folder, self.revision = repository.name, repository.folder, repository.revision
        own = self.folder / CONFIG
        if not own.exists() and not given_config:
            raise LoraKitError(f"{self.name} has no {CONFIG}. Give a model or an adapter folder, or --model-config.")
        self.config = {**(read_json(own) if own.exists() else {}), **given_config}
        self._open, self._fetch_once = functools.cache(open_safetensors), functools.cache(repository.fetch)

    def tensors(self) -> Mapping[str, TensorInfo]:
        return self._tensors

    def read(self, name: str) -> Tensor:
        return self._open(self._tensors[name].file).get_tensor(name)

    def is_floating_point(self, name: str) -> bool:
        return self._open(self._tensors[name].file).get_slice(name).get_dtype().startswith(("F", "BF"))

    @property
    def is_downloaded(self) -> bool:
        return any(self.folder.glob("*.safetensors"))

    def subfolder(self, name: str) -> Path | None:
        self._fetch_once((f"{name}/*",))
        return self.folder / name if (self.folder / name).is_dir() else None

    def weights_folder(self) -> Path:
        self.tensors()
        return self.folder

    @functools.cached_property
    def _tensors(self) -> dict[str, TensorInfo]:
        sharded = (self.folder / INDEX).exists() and not (self.folder / WEIGHTS).exists()
        listed = _read_weight_map(self.folder / INDEX) if sharded else {}
        files = sorted(set(listed.values())) or [WEIGHTS]
        self._repository.fetch(files)
        present = {path.name for path in self.folder.iterdir() if path.is_file()}
        if absent := [file for file in files if file not in present]:
            raise LoraKitError(
                f"{self.name} lacks {name_some(absent)}. Download the model again, or convert it to safetensors."
            )
        found: dict[str, TensorInfo] = {}
        for path in (self.folder / file for file in files):
            shard = self._open(path)
            for name in shard.offset_keys():
                if name in found:
                    raise LoraKitError(f"{name} is in both {found[name].file} and {path}. Download the model again.")
                found[name] = TensorInfo(tuple(shard.get_slice(name).get_shape()), path)
        if lost := sorted(listed.keys() - found.keys()):
            raise LoraKitError(
                f"The shards of {self.name} are missing tensors that its index lists: {name_some(lost)}. "
                "Download the model again."
            )
        return found
