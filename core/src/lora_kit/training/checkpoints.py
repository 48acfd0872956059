"""Checkpoints: each an adapter folder, with the optimiser's state and the run's beside it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import pydantic
from safetensors.torch import save_file
from torch import Tensor

from lora_kit.adapters import RECORD, AdapterRecord, read_record
from lora_kit.common import LoraKitError, OutputFolder, digest, file_digest, log, read_json, write_json
from lora_kit.common.files import numbered
from lora_kit.sources.folder import open_safetensors

_STATE, _OPTIMIZER = "state.json", "optimizer.safetensors"
_VERSION = 1


class RunState(pydantic.BaseModel):
    """Where a run stands. The schedule, the order of the data and the noise all follow from this and its settings."""

    model_config = pydantic.ConfigDict(serialize_by_alias=True)

    version: Literal[1] = 1
    step: int = 0
    examples_seen: int = pydantic.Field(default=0, alias="place")
    total_examples: int = 0  # that the run was to see
    skipped_steps: int = 0
    best_step: int | None = None
    best_loss: float | None = None  # the measure of --best, negated if more is better
    fixed: dict[str, Any] = {}  # all that a resumed run must have the same


class Checkpoints:
    def __init__(self, files: OutputFolder) -> None:
        self._files, self.folder = files, files.path / "checkpoints"

    def path(self, step: int) -> Path:
        return self._files.path / self._name(step)

    def save(self, state: RunState, optimizer: dict[str, Tensor], save_adapter: Callable[[Path], None]) -> None:
        with self._files.staged(self._name(state.step), last=_STATE) as staging:
            save_adapter(staging)
            save_file(optimizer, staging / _OPTIMIZER)
            contents = {**state.model_dump(), "files": {file.name: file_digest(file) for file in staging.iterdir()}}
            write_json(staging / _STATE, {**contents, "digest": digest(contents)})

    def prune(self, state: RunState, keep: int) -> None:
        """Keep the last few and the best. Any after the current step were found damaged."""
        steps = self._steps()
        kept = {*[step for step in steps if step <= state.step][-keep:], state.best_step}
        for step in (step for step in steps if step not in kept):
            self._files.delete(self._files.recorded(f"{self._name(step)}/"))

    def latest(self) -> RunState | None:
        """The newest whole checkpoint's state, or None if there is no checkpoint yet."""
        for step in reversed(steps := self._steps()):
            try:
                return self._read(self.path(step))
            except _DamagedError as damage:
                log.warning(f"The checkpoint {self.path(step)} is damaged ({damage}). Trying the one before.")
        if steps:
            raise LoraKitError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or start again with --overwrite."
            )
        return None

    def base_digest(self) -> str | None:
        """Of the weights that the run began on."""
        record = self._last_record()
        return record.base.weights if record and record.base else None

    def recorded_settings(self) -> dict[str, Any]:
        return record.training if (record := self._last_record()) else {}

    def optimizer_state(self, step: int) -> Mapping[str, Tensor]:
        return open_safetensors(self.path(step) / _OPTIMIZER).get_tensors()

    def _last_record(self) -> AdapterRecord | None:
        """It says nothing of damage, which `latest` reports."""
        for step in reversed(self._steps()):
            if self._files.owns(f"{self._name(step)}/{RECORD}"):
                return read_record(self.path(step))
        return None

    def _steps(self) -> list[int]:
        """Not those of which only a user's additions are left, nor other programs'."""
        ours = {name.rpartition("/")[0] for name in self._files.recorded("checkpoints/")}
        return [step for step in numbered(self.folder, "step") if self._name(step) in ours]

    def _name(self, step: int) -> str:
        return f"checkpoints/step-{step:08d}"

    def _read(self, folder: Path) -> RunState:
        try:
            stored = read_json(folder / _STATE)
        except LoraKitError:
            raise _DamagedError(f"{_STATE} is unreadable") from None
        if isinstance(stored.get("version"), int) and stored["version"] > _VERSION:
            raise LoraKitError(
                f"{folder} has format version {stored['version']}, from a later lora-kit. Upgrade lora-kit."
            )
        if stored.pop("digest", None) != digest(stored):
            raise _DamagedError(f"{_STATE} was changed")
        for name, recorded in stored.pop("files").items():
            if not (folder / name).exists() or file_digest(folder / name) != recorded:
                raise _DamagedError(f"{name} is missing or was changed")
        return RunState.model_validate(stored)


class _DamagedError(Exception):
    pass
