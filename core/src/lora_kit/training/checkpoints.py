"""Checkpoints: each an adapter folder, with the optimiser's state and the run's beside it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import pydantic
from safetensors.torch import save_file
from torch import Tensor

from lora_kit.common import LoraKitError, digest, file_digest, log, read_json, staged_folder, write_json
from lora_kit.common.files import numbered, remove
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
    best_loss: float | None = None
    fixed: dict[str, Any] = {}  # all that a resumed run must have the same


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def save(self, state: RunState, optimizer: dict[str, Tensor], save_adapter: Callable[[Path], None]) -> None:
        with staged_folder(self.path(state.step)) as staging:
            save_adapter(staging)
            save_file(optimizer, staging / _OPTIMIZER)
            contents = {**state.model_dump(), "files": {file.name: file_digest(file) for file in staging.iterdir()}}
            write_json(staging / _STATE, {**contents, "digest": digest(contents)})

    def prune(self, state: RunState, keep: int) -> None:
        """Keep the last few and the best. Any after the current step were found damaged."""
        steps = self._steps()
        kept = {*[step for step in steps if step <= state.step][-keep:], state.best_step}
        for step in set(steps) - kept:
            remove(self.path(step))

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

    def optimizer_state(self, step: int) -> Mapping[str, Tensor]:
        return open_safetensors(self.path(step) / _OPTIMIZER).get_tensors()

    def _steps(self) -> list[int]:
        return list(numbered(self.folder, "step"))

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
