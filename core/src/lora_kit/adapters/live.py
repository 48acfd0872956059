"""The adapters on a loaded model."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lora_kit.adapters.layout import AdaptedModule, AdapterLayout
from lora_kit.adapters.modules import LoraExperts, with_lora
from lora_kit.adapters.overlays import Change, Changes, Overlay, TokenRows
from lora_kit.adapters.record import AdapterRecord, Beneath, TrainedPrompts
from lora_kit.common import LoraKitError, content_digest, named_seed
from lora_kit.layers import elementwise
from lora_kit.network.network import Network
from lora_kit.network.targets import TargetMap


@dataclass(eq=False)
class AdapterInfo:
    """What an adapter's record says of it: its `decoding` defaults, its `training` settings, and its `folder`.

    One that `is_stacked` is never active: only a `Segment` that names it takes it.
    """

    decoding: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    is_stacked: bool = False


@dataclass(eq=False)
class History:
    """What an adapter was trained on. An adapter that replaces it has another, even under the same name."""

    prompts: TrainedPrompts = field(default_factory=TrainedPrompts)
    run: Path | None = None  # the last to train it in this process
    starts: dict[Path, str | None] = field(default_factory=dict)  # its digest as that run, and each round, began
    beneath: Beneath | None = None  # if it is stacked
    saved: int | None = None  # then also when its folder was written
    compared: set[object] = field(default_factory=set)  # and the histories of those that have lain beneath it


class Adapters:
    """Holds any number of adapters, of which at most one is active. Switching never changes what is frozen.

    Among `infos` and `histories`, None is the base, with any adapter that was merged into it.
    """

    def __init__(self, network: Network) -> None:
        self._network, self.module = network, network.module
        self.layouts: dict[str, AdapterLayout] = {}
        self.infos: dict[str | None, AdapterInfo] = {None: AdapterInfo()}
        self.histories: dict[str | None, History] = {None: History()}
        self.active: str | None = None
        self._wrappers: dict[str, Any] = {}  # by the path of the module, or the name of the parameter, that they wrap
        self.dropout_on = self.has_merged = False

    @property
    def targets(self) -> TargetMap:
        return self._network.targets

    def describe(self, name: str | None, record: AdapterRecord | None, folder: Path | None) -> None:
        """Take what is known of a stored adapter, or of a merged base."""
        self.infos[name] = (
            AdapterInfo(record.decoding, record.training, folder) if record else AdapterInfo(folder=folder)
        )
        self.histories[name] = History(TrainedPrompts.of(record))

    def decoding(self, name: str | None) -> dict[str, Any]:
        return self.infos[None].decoding | self.infos[name].decoding

    def trained_prompts(self, name: str | None) -> TrainedPrompts:
        return self.histories[None].prompts | self.histories[name].prompts

    def recompute_options(self) -> dict[str, Any]:
        """For `torch.utils.checkpoint`: recompute with the adapters and the kernels that the forward pass used."""

        @contextlib.contextmanager
        def as_before(name: str | None, dropout: bool, as_in_pass: Callable[[], Any]) -> Iterator[None]:
            with self.using(name, dropout), elementwise.using(self._network.kernels.steps), as_in_pass():
                yield

        def contexts() -> tuple[Any, Any]:
            return contextlib.nullcontext(), as_before(self.active, self.dropout_on, self._network.as_in_this_pass)

        return {"use_reentrant": False, "context_fn": contexts}

    def copy(self, source: str, name: str) -> None:
        self.attach(name, self.layouts[self.named(source)], self.tensors(source), trainable=False)
        info = self.infos[source]
        self.infos[name] = AdapterInfo(*copy.deepcopy((info.decoding, info.training)), info.folder, info.is_stacked)
        self.histories[name] = copy.deepcopy(self.histories[source])

    def attach(self, name: str, layout: AdapterLayout, tensors: Mapping[str, Tensor], trainable: bool) -> None:
        """Add an adapter with copies of these values. If that fails, the model is as it was."""
        self.check_new_name(name)
        was_trainable = [(parameter, parameter.requires_grad) for parameter in self.module.parameters()]
        self.layouts[name], self.infos[name], self.histories[name] = layout, AdapterInfo(), History()
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):  # PEFT draws values that are then replaced
                self._build(name, layout, tensors)
            self.set_trainable(name, trainable)
        except BaseException:
            self.remove(name)
            raise
        finally:
            for parameter, requires_grad in was_trainable:
                parameter.requires_grad_(requires_grad)
            self._apply_state()

    def check_new_name(self, name: str) -> None:
        if name in self.layouts:
            raise LoraKitError(f"The model already has an adapter named '{name}'. Choose another name, or remove it.")
        if not name or "." in name or hasattr(nn.ParameterDict(), name):
            raise LoraKitError(
                f"'{name}' cannot name an adapter: it has a dot, or PyTorch reserves it. Choose another."
            )

    def remove(self, name: str) -> None:
        del self.layouts[self.named(name)], self.infos[name], self.histories[name]
        for path, wrapper in list(self._wrappers.items()):
            if name in wrapper.holds():
                wrapper.drop(name)
            if not wrapper.holds():
                del self._wrappers[path]
                if isinstance(wrapper, Changes):
                    wrapper.uninstall()
                else:
                    self.module.set_submodule(path, wrapper.base_layer)
        self.active = None if self.active == name else self.active
        self._apply_state()

    def named(self, name: str | None) -> str:
        """The name, or for None the active adapter's, if there is such an adapter."""
        name = self.active if name is None else name
        if name is None:
            raise LoraKitError("The model has no active adapter. Add, load or select one first.")
        if name not in self.layouts:
            raise LoraKitError(f"There is no adapter '{name}'. The model has: {', '.join(self.layouts) or 'none'}.")
        return name

    def ordinary(self, name: str) -> str:
        """The name, if it is that of an adapter that all tokens can take."""
        if self.infos[self.named(name)].is_stacked:
            raise LoraKitError(f"'{name}' is a stacked adapter, for some tokens only. Give it as a Segment's adapter.")
        return name

    def stacked(self) -> list[str]:
        return [name for name in self.layouts if self.infos[name].is_stacked]

    def mark_stacked(self, name: str, beneath: Beneath) -> None:
        self.infos[name].is_stacked, self.histories[name].beneath = True, beneath

    def as_beneath(self) -> Beneath:
        """The active adapter, for the record of one that is stacked on it."""
        if self.active is None:
            return Beneath()
        folder = self.infos[self.active].folder
        return Beneath(source=str(folder) if folder else None, digest=content_digest(self.tensors(self.active)))

    def select(self, name: str | None) -> None:
        if name != self.active:
            self.active = None if name is None else self.ordinary(name)
            for wrapper in self._wrappers.values():
                wrapper.select(self.active)

    def set_dropout(self, enabled: bool) -> None:
        """Turn the adapters' own dropout on or off. The base's is always off."""
        if enabled != self.dropout_on:
            self.dropout_on = enabled
            self._apply_state()

    @contextlib.contextmanager
    def using(self, name: str | None, dropout: bool | None = None) -> Iterator[None]:
        before = self.active, self.dropout_on
        self.select(name)
        self.set_dropout(self.dropout_on if dropout is None else dropout)
        try:
            yield
        finally:
            self.select(before[0])
            self.set_dropout(before[1])

    def set_trainable(self, name: str, trainable: bool) -> None:
        for parameter in self.parameters(name).values():
            parameter.requires_grad_(trainable)

    def tensors(self, name: str) -> dict[str, Tensor]:
        """The live values, by key. A shared parameter is under each of its keys."""
        layout = self.layouts[name]
        changes = {
            p: w.changes[name] for p, w in self._wrappers.items() if isinstance(w, Changes) and name in w.holds()
        }
        found: dict[str, Any] = {key: changes[key].copy for key in layout.whole_parameters(self.targets)}
        found |= {layout.copy_key(key, self.targets): changes[key].copy for key in layout.base_copies}
        found |= {layout.rows_key(module): changes[self._rows_place(module)].rows for module in layout.token_rows}
        for module in layout.modules:
            if (target := self.targets[module]).kind == "parameter":
                values = [changes[module].a, changes[module].b]
            else:
                wrapper = self._wrappers[target.path]
                values = wrapper.get(name) if target.expert is None else wrapper.get(name, target.expert)
            found.update(zip(layout.keys_of(module, self.targets), values, strict=True))
        return found

    def parameters(self, name: str) -> dict[str, nn.Parameter]:
        """What an optimiser should hold: each parameter once, with the experts' factors in their stacks."""
        found = {key: tensor for key, tensor in self.tensors(name).items() if isinstance(tensor, nn.Parameter)}
        for path, wrapper in self._wrappers.items():
            if isinstance(wrapper, LoraExperts) and name in wrapper.holds():
                found.update(wrapper.lora[name].named_parameters(prefix=path))
        first_keys = {id(parameter): key for key, parameter in reversed(found.items())}
        return {key: parameter for key, parameter in found.items() if first_keys[id(parameter)] == key}

    def base_layer(self, path: str) -> Any:
        return self._wrappers[path].base_layer if path in self._wrappers else self.module.get_submodule(path)

    def owner(self, parameter: str) -> tuple[Any, str]:
        """The base module that holds a parameter, and its name there."""
        path, _, leaf = parameter.rpartition(".")
        return self.base_layer(path), leaf

    def base_tensor(self, parameter: str) -> Tensor:
        module, leaf = self.owner(parameter)
        return module.parametrizations[leaf].original if parameter in self._wrappers else getattr(module, leaf)

    def fresh_tensors(self, layout: AdapterLayout, seed: int, read_base: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Values that leave the model's outputs as they are. Each module's depend only on the seed and its name."""
        if self._network.device.type == "meta":
            return {key: torch.empty(shape, device="meta") for key, (shape, _) in layout.tensors(self.targets).items()}
        values = {name: self.base_tensor(name) for name in layout.whole_parameters(self.targets)}
        for name, ids in layout.token_rows.items():
            values[layout.rows_key(name)] = read_base(f"{name}.weight")[list(ids)]
        for name, module in layout.modules.items():
            target, keys = self.targets[name], layout.keys_of(name, self.targets)
            generator = torch.Generator().manual_seed(named_seed(seed, name))
            ranks = module.rank * target.count
            a, b = torch.zeros(ranks, target.shape[1]), torch.zeros(target.shape[0], ranks)
            if target.kind == "embedding":  # as in PEFT, here it is A that starts at zero
                b.normal_(generator=generator)
            else:
                a.uniform_(-1, 1, generator=generator).div_(math.sqrt(target.shape[1]))
            values[keys[0]], values[keys[1]] = a, b
            if layout.dora:
                values[keys[2]] = self.base_tensor(f"{name}.weight").float().norm(dim=0 if target.transposed else 1)
        return values

    def _build(self, name: str, layout: AdapterLayout, tensors: Mapping[str, Tensor]) -> None:
        dtypes = {key: getattr(torch, dtype) for key, (_, dtype) in layout.tensors(self.targets).items()}
        firsts = {key: group[0] for group in layout.shared for key in group}
        made: dict[str, Any] = {}

        def parameter(key: str, device: torch.device, frozen_in: torch.dtype | None = None) -> Any:
            first = firsts.get(key, key)
            if first not in made:
                values = tensors[key].detach().to(device, frozen_in or dtypes[key], copy=True).contiguous()
                made[first] = values if frozen_in else nn.Parameter(values)
            if made[first].device != device:
                raise LoraKitError(f"{key} and {first} are one parameter, on two devices. Put their layers on one.")
            return made[first]

        stacks: dict[str, dict[int, AdaptedModule]] = {}
        for module, adapted in layout.modules.items():
            target = self.targets[module]
            if target.kind == "parameter":
                a, b = (parameter(key, self.base_tensor(module).device) for key in layout.keys_of(module, self.targets))
                self._change(name, module).put_factors(target, adapted.scaling, a, b)
                self._wrappers[module].compute_once_per_pass()
                continue
            if target.expert is not None:
                stacks.setdefault(target.path, {})[target.expert] = adapted
                continue
            base = self.base_layer(module)
            if target.kind == "expert":
                a, b = (parameter(key, base.weight.device) for key in layout.keys_of(module, self.targets))
                self._wrap(module, self._wrappers.get(module) or LoraExperts(base)).put(name, adapted, a, b)
                continue
            device = next(iter((*base.parameters(), *base.buffers()))).device
            wrapper = self._wrap(module, with_lora(self.module.get_submodule(module), name, adapted, layout))
            wrapper.put(name, [parameter(key, device) for key in layout.keys_of(module, self.targets)])
        for path, experts in stacks.items():
            self._wrap(path, self._wrappers.get(path) or LoraExperts(self.base_layer(path))).add(name, experts)
        for key in layout.whole_parameters(self.targets):
            self._change(name, key).put_copy(parameter(key, self.base_tensor(key).device))
        for key in layout.base_copies:
            own = self.base_tensor(key)
            self._change(name, key).put_copy(parameter(layout.copy_key(key, self.targets), own.device, own.dtype))
        for module, ids in layout.token_rows.items():
            rows = parameter(layout.rows_key(module), self.base_tensor(f"{module}.weight").device)
            place = self._rows_place(module)
            if module in self.targets.plain_tables and place not in self._wrappers:
                self._wrappers[place] = TokenRows(self.base_layer(module))
            self._change(name, place).put_rows(ids, rows)
        for key, view in self.tensors(name).items():
            if firsts.get(key, key) not in made:  # a part of a stack of experts
                view.copy_(tensors[key])

    def _rows_place(self, module: str) -> str:
        return f"{module}.token_rows" if module in self.targets.plain_tables else f"{module}.weight"

    def _change(self, name: str, parameter: str) -> Change:
        """What the adapter does to a base parameter, which at first is nothing."""
        if parameter not in self._wrappers:
            self._wrappers[parameter] = Overlay(*self.owner(parameter))
        changes = self._wrappers[parameter].changes
        if name not in changes:
            changes[name] = Change()
        return changes[name]

    def _wrap(self, path: str, wrapper: Any) -> Any:
        self.module.set_submodule(path, wrapper)
        self._wrappers[path] = wrapper
        return wrapper

    def _apply_state(self) -> None:
        for wrapper in self._wrappers.values():
            wrapper.select(self.active)
            wrapper.train(self.dropout_on)
