"""The weight matrices of a base model that can take an adapter, under the checkpoint's names."""

import copy
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers.pytorch_utils import Conv1D

from lora_kit.common import LoraKitError, WarnOnce
from lora_kit.layers.experts import GroupedLinear, expert_name
from lora_kit.layers.linear import Linear
from lora_kit.plugin import LoraTargets
from lora_kit.plugin.records import ROLES

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Target:
    """One weight matrix or, of the kind `parameter`, any parameter that PEFT's `target_parameters` could name."""

    name: str
    kind: Literal["linear", "embedding", "expert", "parameter"]
    shape: tuple[int, int]  # outputs, inputs
    transposed: bool  # stored as [inputs, outputs]
    path: str  # of the live module, which for an expert holds the whole stack
    expert: int | None  # None for a stack that is one tensor in the checkpoint, and so one target
    roles: tuple[str, ...]
    layer: int | None
    stack: str | None  # encoder or decoder
    count: int = 1  # matrices in a parameter that fuses experts

    @property
    def is_parameter(self) -> bool:
        """Whether PEFT sees no layer here, but one of a module's parameters."""
        return self.kind == "parameter" or (self.kind == "expert" and self.expert is None)

    @property
    def block(self) -> str | None:
        """The path of the block that holds it."""
        return (
            None
            if self.layer is None
            else f".{self.path}.".partition(f".{self.layer}.")[0].lstrip(".") + f".{self.layer}"
        )

    @property
    def weight(self) -> str:
        """The name of the parameter."""
        return self.name if self.is_parameter else f"{self.name}.weight"


class TargetMap:
    def __init__(
        self, module: nn.Module, declared: LoraTargets | None, defaults: Mapping[str, Any], warn_once: WarnOnce
    ) -> None:
        names = {child: name for name, child in module.named_modules()}
        head, embedding = (getattr(module, f"get_{end}_embeddings", lambda: None)() for end in ("output", "input"))
        if head not in names or embedding not in names:
            raise LoraKitError(
                f"{type(module).__name__} does not say which modules are its embedding and its head. "
                "Its plugin must give it get_input_embeddings and get_output_embeddings."
            )
        self.head, self.embedding = names[head], names[embedding]
        self.module_names = list(names.values())
        self.parameter_shapes = {name: tuple(p.shape) for name, p in module.named_parameters(remove_duplicate=False)}
        self.ties = _tied_parameters(module)
        buffers = module.state_dict().keys() & dict(module.named_buffers())
        self.stateful = {name.rpartition(".")[0] for name in buffers}
        self.blocks = _blocks(module)
        self.is_quantized = False
        self.split: set[str] = set()  # the parameters of which a process holds only a part
        self._roles = [
            (re.compile(rf"(.*\.)?({end})"), roles) for end, roles in (declared.roles if declared else {}).items()
        ]
        self.twins = declared.twins if declared else {}
        self.modules = {target.name: target for target in self._find(module)}
        self.parameters = {target.name: target for target in self._find_parameters(module)}
        self.unused: tuple[str, ...] = ()  # patterns for the checkpoint's tensors that the model has no use for
        self.warn_once = warn_once  # plans and adapters are checked on the meta device first
        self.checkpoint_vocabulary = self.vocabulary_size
        ends = (*self.parameters_in(self.embedding), *self.parameters_in(self.head))
        by_token = [name for name in ends if self.parameter_shapes[name][:1] == (self.vocabulary_size,)]
        self.token_tables = list(dict.fromkeys(alias for name in by_token for alias in self.tied_to(name)))
        self.token_buffers = [n for n, b in module.named_buffers(recurse=False) if b.shape == (1, self.vocabulary_size)]
        self.new_tokens: dict[str, int] = {}  # with their ids: those whose rows a new adapter trains
        self.input_only: str | None = None  # the one of them that is never predicted
        is_plain = type(embedding) is nn.Embedding and type(head) is Linear and head.bias is None
        self.plain_tables = {self.embedding, self.head} if is_plain else set()  # that only look up, or multiply
        linear = [name for name, target in self.modules.items() if target.kind == "linear" and name != self.head]
        self.config: LoraConfig = declared.config if declared else LoraConfig(r=16, lora_alpha=32)
        self.plan_defaults = {"rank": self.config.r, "dropout": self.config.lora_dropout, **defaults}
        everything = self.config.target_modules in (None, "all-linear")
        self.default = linear if everything else [n for n in self.modules if check_target_module_exists(self.config, n)]

    def __getitem__(self, name: str) -> Target:
        return self.modules.get(name) or self.parameters[name]

    @property
    def vocabulary_size(self) -> int:
        return self.modules[self.head].shape[0]

    @property
    def is_resized(self) -> bool:
        return self.vocabulary_size != self.checkpoint_vocabulary

    def with_vocabulary(self, size: int) -> "TargetMap":
        """The targets as they would be with so many rows in the embedding and the head."""
        new = copy.copy(self)
        new.modules, new.parameter_shapes = dict(self.modules), dict(self.parameter_shapes)
        for name in self.token_tables:
            new.parameter_shapes[name] = (size, *self.parameter_shapes[name][1:])
            if target := self.modules.get(name.removesuffix(".weight")):
                shape = (target.shape[0], size) if target.transposed else (size, target.shape[1])
                new.modules[target.name] = replace(target, shape=shape)
        return new

    @property
    def is_head_tied(self) -> bool:
        return f"{self.head}.weight" in self.tied_to(f"{self.embedding}.weight")

    @property
    def repeats(self) -> set[str]:
        """Every name of a tied parameter but its first."""
        return {name for names in self.ties for name in names[1:]}

    @functools.cached_property
    def parameters_by_owner(self) -> dict[str, list[str]]:
        """The targets for which `is_parameter` holds, in order, by the module that has them in PEFT's view."""
        found: dict[str, list[str]] = {}
        for name in (name for name, target in (self.modules | self.parameters).items() if target.is_parameter):
            found.setdefault(name.rpartition(".")[0], []).append(name)
        return found

    def tied_to(self, parameter: str) -> tuple[str, ...]:
        """Every name of a parameter."""
        return next((names for names in self.ties if parameter in names), (parameter,))

    def parameters_in(self, module_name: str) -> list[str]:
        return [name for name in self.parameter_shapes if name.startswith(f"{module_name}.")]

    def with_twins(self, named: Mapping[str, _Value]) -> dict[str, _Value]:
        """Each value under its own name, and under any second one. See `LoraTargets.twins`."""
        return {**named, **{renamed(name, self.twins): value for name, value in named.items()}}

    def _find(self, module: nn.Module) -> Iterator[Target]:
        for path, child in module.named_modules():
            layer, stack = self.place(path)
            if isinstance(child, GroupedLinear) and child.is_fused:
                count, outputs, inputs = child.shape
                yield Target(path, "expert", (outputs, inputs), False, path, None, ("experts",), layer, stack, count)
            elif isinstance(child, GroupedLinear):
                count, outputs, inputs = child.weight.shape
                roles = self._roles_of(expert_name(path, 0))
                for expert in range(count):
                    name = expert_name(path, expert)
                    yield Target(name, "expert", (outputs, inputs), False, path, expert, roles, layer, stack)
            elif isinstance(child, nn.Linear):
                shape = child.out_features, child.in_features
                yield Target(path, "linear", shape, False, path, None, self._roles_of(path), layer, stack)
            elif isinstance(child, Conv1D | nn.Embedding):
                kind: Literal["linear", "embedding"] = "embedding" if isinstance(child, nn.Embedding) else "linear"
                shape = child.weight.shape[1], child.weight.shape[0]
                yield Target(path, kind, shape, True, path, None, self._roles_of(path), layer, stack)

    def _find_parameters(self, module: nn.Module) -> Iterator[Target]:
        taken = {f"{target.path}.weight" for target in self.modules.values()}
        for name, shape in self.parameter_shapes.items():
            if len(shape) in (2, 3) and name not in taken and (path := name.rpartition(".")[0]):
                is_fused = len(shape) == 3
                transposed = is_fused and bool(getattr(module.get_submodule(path), "is_transposed", False))
                outputs, inputs = shape[-2:][::-1] if transposed else shape[-2:]
                roles, count = ("experts",) if is_fused and "expert" in path else (), shape[0] if is_fused else 1
                yield Target(
                    name, "parameter", (outputs, inputs), transposed, path, None, roles, *self.place(name), count
                )

    def place(self, name: str) -> tuple[int | None, str | None]:
        """The layer and the stack that hold a module or a parameter."""
        return next((at for block, at in self.blocks.items() if name.startswith(f"{block}.")), (None, None))

    def _roles_of(self, name: str) -> tuple[str, ...]:
        if name == self.head:
            return ("head",)
        if f"{name}.weight" in self.tied_to(f"{self.embedding}.weight"):
            return ("embedding",)
        found = next((roles for pattern, roles in self._roles if pattern.fullmatch(name)), ())
        roles = (found,) if isinstance(found, str) else tuple(found)
        if unknown := set(roles) - set(ROLES):
            raise LoraKitError(f"The plugin gives {name} the role {unknown.pop()}. It must use: {', '.join(ROLES)}.")
        return roles


def renamed(name: str, modules: Mapping[str, str]) -> str:
    return next(
        (new + name.removeprefix(old) for old, new in modules.items() if f"{name}.".startswith(f"{old}.")), name
    )


def _tied_parameters(module: nn.Module) -> list[tuple[str, ...]]:
    names: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return [tuple(group) for group in names.values() if len(group) > 1]


def _blocks(module: nn.Module, prefix: str = "") -> dict[str, tuple[int, str | None]]:
    """The layer number and the stack of each member of the outermost module lists, by name."""
    found: dict[str, tuple[int, str | None]] = {}
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            stack = next((part for part in prefix.split(".") if part in ("encoder", "decoder")), None)
            found |= {f"{prefix}{name}.{layer}": (layer, stack) for layer in range(len(child))}
        else:
            found |= _blocks(child, f"{prefix}{name}.")
    return found
