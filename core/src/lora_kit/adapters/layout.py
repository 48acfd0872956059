"""What an adapter consists of, apart from its values."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import pydantic

from lora_kit.common import LoraKitError, name_some
from lora_kit.network.targets import TargetMap

DtypeName = Literal["float32", "bfloat16", "float16"]


class Frozen(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)
    _later_fields: ClassVar[tuple[str, ...]] = ()
    """Left out while empty, so that what does not use them keeps the files and fingerprints that it had."""

    @pydantic.model_serializer(mode="wrap")
    def _without_empty_later_fields(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value or key not in self._later_fields}


class AdaptedModule(Frozen):
    """W + scaling * B A, for a weight W of `shape` (outputs, inputs)."""

    shape: tuple[int, int]
    rank: int = pydantic.Field(gt=0)
    alpha: float
    scaling: float
    dropout: float = pydantic.Field(0.0, ge=0, lt=1)
    dtype: DtypeName = "float32"


def scaling(rank: int, alpha: float, rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if rslora else rank)


class AdapterLayout(Frozen):
    """Tensors go by their keys in a PEFT file, less the prefix."""

    modules: dict[str, AdaptedModule]
    whole_modules: dict[str, DtypeName] = {}
    shared: tuple[tuple[str, ...], ...] = ()
    rslora: bool = False
    dora: bool = False
    base_copies: tuple[str, ...] = ()
    """Parameters of the base that the adapter replaces with values of its own, which it does not train."""
    token_rows: dict[str, tuple[int, ...]] = {}
    """For an embedding or a head, the ids of the tokens whose rows are trained: PEFT's `trainable_token_indices`."""
    full: DtypeName | None = None
    """If it has its own copy of every parameter, and nothing else: their dtype."""
    _later_fields = ("base_copies", "token_rows", "full")

    def keys_of(self, module: str, targets: TargetMap) -> tuple[str, ...]:
        """The keys of a module's A, B and, with DoRA, magnitude."""
        if targets[module].kind == "embedding":
            return f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"
        if targets[module].is_parameter:  # PEFT wraps a module once for each, with its last parameter outermost
            owner = module.rpartition(".")[0]
            module = owner + ".base_layer" * self._adapted_parameters(owner, targets)[::-1].index(module)
        factors = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
        return (*factors, f"{module}.lora_magnitude_vector") if self.dora else factors

    def copy_key(self, parameter: str, targets: TargetMap) -> str:
        """The key of one of `base_copies`: its name among the wrappers that PEFT would add."""
        module, _, leaf = parameter.rpartition(".")
        if module in self.token_rows:
            return f"{module}.token_adapter.base_layer.{leaf}"
        depth = (module in self.modules) + len(self._adapted_parameters(module, targets))
        return f"{module}{'.base_layer' * depth}.{leaf}"

    def rows_key(self, module: str) -> str:
        """The key of a module's `token_rows`. Despite its name, it holds the rows themselves."""
        return f"{module}.token_adapter.trainable_tokens_delta"

    def _adapted_parameters(self, module: str, targets: TargetMap) -> list[str]:
        return [name for name in targets.parameters_by_owner.get(module, ()) if name in self.modules]

    @property
    def changed_modules(self) -> set[str]:
        return {*self.modules, *self.whole_modules, *self.token_rows}

    def whole_parameters(self, targets: TargetMap) -> dict[str, DtypeName]:
        if self.full:
            return dict.fromkeys(targets.parameter_shapes, self.full)
        return {name: dtype for module, dtype in self.whole_modules.items() for name in targets.parameters_in(module)}

    def tensors(self, targets: TargetMap) -> dict[str, tuple[tuple[int, ...], DtypeName]]:
        """Every tensor's shape and dtype, by key."""
        found = {
            name: (targets.parameter_shapes[name], dtype) for name, dtype in self.whole_parameters(targets).items()
        }
        for name in self.base_copies:
            found[self.copy_key(name, targets)] = targets.parameter_shapes[name], "float32"
        for name, ids in self.token_rows.items():
            found[self.rows_key(name)] = (len(ids), targets.parameter_shapes[f"{name}.weight"][1]), "float32"
        for name, module in self.modules.items():
            (outputs, inputs), ranks = module.shape, module.rank * targets[name].count
            shapes = (ranks, inputs), (outputs, ranks), (outputs,)
            found |= {
                key: (shape, module.dtype) for key, shape in zip(self.keys_of(name, targets), shapes, strict=False)
            }
        return found

    def is_like(self, other: "AdapterLayout") -> bool:
        """Equal, but for the order of what is shared."""
        ours, theirs = (each.model_dump() | {"shared": set(map(frozenset, each.shared))} for each in (self, other))
        return ours == theirs

    def trained_shapes(self, targets: TargetMap) -> dict[str, tuple[int, ...]]:
        """Of each parameter once."""
        others = {key for group in self.shared for key in group[1:]}
        others |= {self.copy_key(name, targets) for name in self.base_copies}
        return {key: shape for key, (shape, _) in self.tensors(targets).items() if key not in others}

    def is_plain(self, targets: TargetMap) -> bool:
        """Whether it only adds B A to linear layers, so that each token of a pass can take it or not."""
        is_linear = all(targets[name].kind == "linear" and targets[name].expert is None for name in self.modules)
        return is_linear and not (self.dora or self.full or self.whole_modules or self.base_copies or self.token_rows)

    def check_stackable(self, targets: TargetMap) -> None:
        if not self.is_plain(targets) or any(targets[name].layer is None for name in self.modules):
            raise LoraKitError(
                "An adapter for some tokens only must be plain LoRA on the blocks' linear layers: no --full, DoRA, "
                "experts, embedding, head or whole modules. Train it without them, as with --targets attention."
            )

    def check(self, targets: TargetMap) -> None:
        """Refuse what cannot be built on this model."""
        if self.dora and (unfit := [name for name in self.modules if targets[name].kind != "linear"]):
            raise LoraKitError(
                f"DoRA is for plain linear layers, not {name_some(unfit, 2)}. Leave out one or the other."
            )
        if unfit := [name for name, m in self.modules.items() if m.dropout and targets[name].kind == "parameter"]:
            raise LoraKitError(
                f"LoRA on {name_some(unfit, 2)} changes the weight itself, so it cannot have dropout. Set it to 0."
            )
        for name, ids in self.token_rows.items():
            if len(set(ids)) < len(ids) or not all(
                0 <= id < targets.parameter_shapes[f"{name}.weight"][0] for id in ids
            ):
                raise LoraKitError(
                    f"The trainable_token_indices of {name} repeat a token, or name one that the model lacks. "
                    "Restore the adapter, with its saved embeddings and tokenizer."
                )
        if self.full and (targets.split or targets.is_quantized):
            raise LoraKitError(
                "--full needs whole weights in each process, so it has no --quantize and no --parallel but ddp. Leave "
                "that out. To run a result in those ways, merge it."
            )
        for whole in self.whole_modules:
            self._check_whole(whole, targets)
        self._check_sharing(targets)
        if targets.split:
            self._check_split(targets)

    def _check_split(self, targets: TargetMap) -> None:
        def is_split(name: str) -> bool:
            return f"{targets[name].path}.weight" in targets.split

        if self.dora and any(map(is_split, self.modules)):
            raise LoraKitError("DoRA needs whole weights in each process. Leave it out, or use --parallel ddp.")
        tables = [n for n in self.modules if targets[n].kind == "embedding" and not targets[n].roles]
        in_place = (
            *(*self.whole_parameters(targets), *self.base_copies),
            *(f"{name}.weight" for name in self.token_rows if name not in targets.plain_tables),
            *(name for name in self.modules if targets[name].kind == "parameter"),
        )
        whole = [
            name
            for name in in_place
            if name in targets.split or any(name.startswith(f"{block}.") for block in targets.blocks)
        ]
        if unfit := [*whole, *filter(is_split, tables)]:
            raise LoraKitError(
                f"{name_some(unfit, 2)} cannot be replaced, or adapted as a table or a fused parameter, since it or "
                "its block is split over processes. Leave it out, or use --parallel ddp."
            )

    def _check_whole(self, whole: str, targets: TargetMap) -> None:
        every = (*targets.modules.values(), *targets.parameters.values())
        inside = [target for target in every if f"{target.path}.".startswith(f"{whole}.")]
        if both := [target.name for target in inside if target.name in self.modules]:
            raise LoraKitError(f"{name_some(both, 2)} would get LoRA and also be trained whole. Choose one.")
        has_state = any(f"{name}.".startswith(f"{whole}.") for name in targets.stateful)
        if has_state or any(target.kind == "expert" for target in inside):
            raise LoraKitError(
                f"{whole} cannot be trained whole: it is quantised, or holds routed experts or buffers. "
                "Give it LoRA, or name the modules inside it that can be."
            )
        if not targets.parameters_in(whole):
            raise LoraKitError(f"{whole} has no parameters to train. Take it out of modules_to_save.")

    def _check_sharing(self, targets: TargetMap) -> None:
        tensors: Mapping[str, object] = self.tensors(targets) if self.shared else {}
        keys = [key for group in self.shared for key in group]
        if strays := [key for key in keys if key not in tensors or keys.count(key) > 1]:
            raise LoraKitError(f"The adapter's sharing names {name_some(strays)} wrongly. Restore its lora_kit.json.")
        for first, *others in self.shared:
            if odd := [key for key in others if tensors[key] != tensors[first]]:
                raise LoraKitError(
                    f"{first} {tensors[first]} and {odd[0]} {tensors[odd[0]]} cannot be one parameter. "
                    "Share only tensors of one shape and dtype."
                )
