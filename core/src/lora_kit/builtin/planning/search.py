"""Looks for the fastest way in which a run fits on some GPUs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lora_kit.builtin.planning.gpus import GPU
from lora_kit.builtin.planning.memory import CUDA_CONTEXT, USABLE, Workload, first_fitting
from lora_kit.commands import LoraKitError, ModelSettings, flag, size_text

_MOST_GPUS = 64


class Way(NamedTuple):
    placing: dict[str, Any]  # the options that place the model
    workload: Workload  # as `train` would choose it with those


@dataclass(frozen=True)
class Search:
    """What the user gave stays as it is."""

    workload: Workload
    loading: ModelSettings
    given: dict[str, Any]  # of training's options
    gpu: GPU

    def fitting(self, count: int) -> Way:
        self._check(count)
        if found := self._first(count):
            return found
        least = min(each.workload.total for each in self._ways(count))
        problem = (
            f"Nothing fits on {count} x {self.gpu.name}: the least that each would need is about {size_text(least)}, "
            f"and a plan may take nine tenths of its {size_text(self.gpu.memory)}."
        )
        if (fewest := self.fewest(count + 1)) and (found := self._first(fewest, may_quantize=False)):
            raise LoraKitError(f"{problem} It fits on {fewest}, with --gpus {fewest} {as_flags(found.placing)}.")
        fixed = (self.loading.given() | self.given).keys() & {"parallel", "token_budget", "checkpointing"}
        freed = f", leave out {' and '.join(map(flag, sorted(fixed)))}" * bool(fixed)
        raise LoraKitError(
            f"{problem} Nor would {_MOST_GPUS} do. Lower --max-length{freed}, or take a larger GPU or a smaller model."
        )

    def fewest(self, least: int) -> int | None:
        """How many GPUs would do, with 4-bit weights only if the user asked for them."""
        return next((count for count in range(least, _MOST_GPUS + 1) if self._first(count, may_quantize=False)), None)

    @property
    def _room(self) -> float:
        return CUDA_CONTEXT + USABLE * (self.gpu.memory - CUDA_CONTEXT)

    @property
    def _needs_whole_layers(self) -> bool:
        return bool(self.loading.quantize or self.workload.sizes.needs_whole_layers)

    def _check(self, count: int) -> None:
        loading = self.loading
        if loading.tp_size and loading.parallel != "tp":
            raise LoraKitError("--tp-size is for --parallel tp. Add that, or leave it out.")
        if loading.parallel in ("fsdp", "tp") and (self._needs_whole_layers or loading.device_map):
            refused = "--quantize, --full, --dora or --device-map, and trains no split module whole"
            raise LoraKitError(f"--parallel {loading.parallel} takes no {refused}. Leave one out.")
        if loading.device_map not in (None, "auto"):
            raise LoraKitError("A plan spreads the model over all of --gpus. Give --device-map auto, or leave it out.")
        if self.workload.sizes.is_full and loading.quantize:
            raise LoraKitError("--full cannot train 4-bit weights. Leave out --quantize.")
        if not self._splits_evenly(count):
            raise LoraKitError("--tp-size must divide both --gpus and the model's key-value heads. Give one that does.")

    def _tp_size(self, count: int) -> int:
        return (self.loading.tp_size or count) if self.loading.parallel == "tp" else 1

    def _splits_evenly(self, count: int) -> bool:
        shape, size = self.workload.sizes.shape, self._tp_size(count)
        return not count % size and not (shape and shape.key_heads % size)

    def _first(self, count: int, may_quantize: bool = True) -> Way | None:
        ways = self._ways(count, may_quantize) if self._splits_evenly(count) else ()
        return next((each for each in ways if each.workload.total <= self._room), None)

    def _placings(self, count: int, may_quantize: bool) -> Iterator[dict[str, Any]]:
        """The fastest first."""
        loading = self.loading
        given = loading.model_dump(include={"device_map", "parallel", "tp_size", "quantize"}, exclude_none=True)
        is_open = count > 1 and not (loading.parallel or loading.device_map)
        yield ({"parallel": "ddp"} if is_open else {}) | given
        if is_open and not self._needs_whole_layers:
            yield {"parallel": "fsdp"}
        if may_quantize and not self.workload.sizes.is_full and loading.parallel in (None, "ddp"):
            yield given | {"quantize": "nf4"}
        if is_open and self._needs_whole_layers:
            yield given | {"device_map": "auto"}

    def _ways(self, count: int, may_quantize: bool = True) -> Iterator[Way]:
        for placing in self._placings(count, may_quantize):
            spread = count if "device_map" in placing else 1
            choices = self.workload.replace(
                quantized="quantize" in placing,
                parallel=placing.get("parallel", "ddp"),
                processes=count // spread,
                tp_size=self._tp_size(count),
                devices=spread,
            ).choices(self.given, {})
            yield Way(placing, choices[first_fitting(choices, self._room)])


def as_flags(settings: Mapping[str, Any]) -> str:
    switches = {name: flag(name if each else f"no_{name}") for name, each in settings.items() if type(each) is bool}
    return " ".join(switches.get(name) or f"{flag(name)} {each}" for name, each in settings.items())
