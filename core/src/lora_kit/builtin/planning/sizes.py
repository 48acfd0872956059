"""Counts the values in a model and its adapter, from their structure alone."""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from lora_kit.layers import Experts, PackedModel, RMSNorm, Shape
from lora_kit.model import Model, Target

Shapes = Mapping[str, tuple[int, ...]]
_FACTORS = (".lora_A.weight", ".lora_B.weight")


class Kept(NamedTuple):
    """Values that a block stores for the backward pass, for each token."""

    whole: float
    split: float  # by tensor parallelism
    in_float32: float


@dataclass(frozen=True)
class Sizes:
    width: int
    vocabulary: int
    shape: Shape | None  # of a model on our own layers
    block_size: int | None  # if attention has blocks
    blocks: Sequence[int]  # in each one's matrices
    kept: Sequence[Kept]
    embedding: int
    head: int  # 0 if it is the embedding
    is_head_trained: bool
    others: int
    largest_stack: int
    active: float  # in the blocks' matrices that one token meets
    trained: int
    is_full: bool
    needs_whole_layers: bool  # which fsdp and tp do not leave
    largest_dora: int
    has_experts: bool

    @classmethod
    def of(cls, model: Model, trained: Shapes) -> Self:
        by_block, stacks = collections.defaultdict[str, list[Target]](list), collections.Counter[str]()
        for target in (each for each in model.targets.values() if each.block):
            by_block[str(target.block)].append(target)
            stacks[target.path] += _values(target)
        head, embedding = (
            next(each for each in model.targets.values() if role in each.roles) for role in ("head", "embedding")
        )
        tables = [next(model.module.get_submodule(each.path).parameters()) for each in (head, embedding)]
        own = {
            id(each) for name in filter(None, model.adapter_info) for each in model.adapter_parameters(name).values()
        }
        fused = _outside(model, set(stacks), own | set(map(id, tables)))
        experts = [each for each in model.module.modules() if isinstance(each, Experts)]
        config = model.source.config
        routed = next((config[key] for key in ("num_local_experts", "num_experts") if config.get(key)), 1)
        share = experts[0].per_token / experts[0].count if experts else config.get("num_experts_per_tok", 1) / routed
        inside = [each for targets in by_block.values() for each in targets]
        is_full = all(f"{each.path}.weight" in trained for each in inside)
        prefixes = tuple(f"{block}." for block in by_block)
        in_blocks = [key for key in trained if key.startswith(prefixes)]
        replaces = f"{embedding.path}.weight" in trained or any(not key.endswith(_FACTORS) for key in in_blocks)
        owners = (each.name.rpartition(".")[0] for each in inside if each.kind == "parameter")
        replaces |= any(owner + _FACTORS[0] in trained for owner in owners)
        return cls(
            width=model.width,
            vocabulary=model.vocabulary_size,
            shape=model.module.shape if isinstance(model.module, PackedModel) else None,
            block_size=model.block_size if model.pattern in ("block-causal", "open-block") else None,
            blocks=[sum(map(_values, targets)) for targets in by_block.values()],
            kept=[_kept(model, block, targets, trained, is_full) for block, targets in by_block.items()],
            embedding=_values(embedding),
            head=0 if tables[0] is tables[1] else _values(head),
            is_head_trained=any(key.startswith(f"{head.name}.") for key in trained),
            others=sum(map(math.prod, fused)),
            largest_stack=max(stacks.values(), default=0),
            active=sum(_values(each) * (share if each.kind == "expert" else 1) for each in inside)
            + share * sum(math.prod(each) for each in fused if len(each) == 3),
            trained=sum(map(math.prod, trained.values())),
            is_full=is_full,
            needs_whole_layers=replaces,
            largest_dora=max((_values(each) for each in model.targets.values() if _has_dora(each, trained)), default=0),
            has_experts=bool(experts),
        )


def _values(target: Target) -> int:
    return target.count * math.prod(target.shape)


def _has_dora(target: Target, trained: Shapes) -> bool:
    return f"{target.name}.lora_magnitude_vector" in trained


def _outside(model: Model, paths: set[str], left_out: set[int]) -> list[tuple[int, ...]]:
    """The shapes of the parameters that are no matrix of the modules at these paths, whatever wraps those."""

    def is_inside(name: str) -> bool:
        return any(name.rsplit(".", depth)[0] in paths for depth in (1, 2, 3, 4))

    found = (each for name, each in model.module.named_parameters() if each.dim() < 2 or not is_inside(name))
    return [tuple(each.shape) for each in found if id(each) not in left_out]


def _kept(model: Model, block: str, targets: Sequence[Target], trained: Shapes, is_full: bool) -> Kept:
    targets = [each for each in targets if not each.expert]  # the first stands for its stack
    # DoRA takes PEFT's path, which keeps each input and two outputs in float32.
    dora = sum(2 * each.shape[0] + each.shape[1] for each in targets if _has_dora(each, trained))
    modules = list(model.module.get_submodule(block).modules())
    per_token = max((each.per_token for each in modules if isinstance(each, Experts)), default=0)
    if is_full or not isinstance(model.module, PackedModel):  # every input and output, and the steps between them
        shapes = [each.shape for each in targets for _ in range(per_token if each.kind == "expert" else 1)]
        return Kept(1.2 * sum(map(min, shapes)), 1.2 * sum(map(max, shapes)), dora)
    norms = sum(isinstance(each, RMSNorm) and len(each.weight) == model.width for each in modules)
    kept = 0.0
    for target in targets:
        outputs, inputs = target.shape
        if target.kind == "expert":
            owner = target.name.rpartition(".")[0] if target.is_parameter else target.name
            kept += per_token * (min(target.shape) * 2 / 3 + inputs * (f"{owner}.lora_A.weight" in trained))
        elif "down" not in target.roles:
            kept += inputs if "output" in target.roles else outputs
    return Kept(max(2, norms) * model.width, kept, dora)
