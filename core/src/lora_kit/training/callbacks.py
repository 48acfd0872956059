"""What watches a run: a program's callbacks, and plugins' monitors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from lora_kit.common import LoraKitError
from lora_kit.model import Model
from lora_kit.objectives import Objective
from lora_kit.plugin.choices import offered_classes
from lora_kit.settings import ReadSettings, TrainSettings, flag

_LEFT_TO_MONITORS = ("best", "extract", "show_answers", "report_to")
Callback = Callable[[Model, dict[str, Any]], object]
"""Called in every process after each step with its metrics, to which it may add. True saves and ends the run.
Any other result is ignored.
"""


@dataclass
class Monitor:
    """Measures a run or reports on it. A plugin's `monitors` hook names it, and every run then makes one."""

    options: ClassVar[tuple[str, ...]] = ()
    """The options of `train` that it carries out. Those that no monitor does are refused."""
    reports: ClassVar[tuple[str, ...]] = ()
    """The names of the files that it writes."""

    model: Model
    """On the meta device, unless the run was given a loaded one."""
    settings: TrainSettings
    objective: Objective
    sources: dict[str, list[str]]
    """Of `data` and `eval_data`, to be read with `reading`. A list is empty if the run has examples in its place."""
    reading: ReadSettings
    examples: Sequence[Any]
    decoding: dict[str, Any]
    """The options that the adapter's record will have."""
    folder: Path
    trained: Mapping[str, tuple[int, ...]]
    """The shape of each tensor that the run trains, by its key in a PEFT file."""
    total_examples: int
    """How many the run will see."""
    devices: Mapping[Any, float]
    """Each one's share of the weights."""
    evaluates = False
    """Set it, on the class or in `__post_init__`, for `evaluate` to be called."""

    def __post_init__(self) -> None:
        """Called before the weights are loaded, and so the place to refuse options."""

    def fit(self, recorded: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, float]]:
        """Called last before loading, also in a dry run, with the settings of any run that is resumed. Returns the
        `token_budget` and `checkpointing` to take, if it chooses them, and any estimate of the bytes at the peak.
        """
        return {}, {}

    def evaluate(self, model: Model) -> dict[str, Any]:
        """Further held-out metrics, at each evaluation. Called in every process."""
        return {}

    def watching(self, config: Mapping[str, Any], step: int) -> AbstractContextManager[Sequence[Callback]]:
        """A block around the steps that follow `step`, which gives callbacks. Only the main process has it."""
        return nullcontext(())

    def report(self, metrics: Sequence[Mapping[str, Any]]) -> dict[str, str | bytes]:
        """Its `reports`, by name, once the run has ended and its adapter is in the folder."""
        return {}


def monitor_types(settings: TrainSettings) -> list[type[Monitor]]:
    found = offered_classes("monitors", Monitor)
    for name in set(_LEFT_TO_MONITORS).difference(*(each.options for each in found)):
        if getattr(settings, name) != TrainSettings.options()[name].default:
            raise LoraKitError(f"{flag(name)} needs a plugin that is switched off. See LORA_KIT_DISABLE_PLUGINS.")
    return found
