"""How a model computes: the plain path, which a plugin can replace in parts."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lora_kit.batch import Batch, KeyValueCache, Segment
from lora_kit.common import LoraKitError
from lora_kit.layers.elementwise import EAGER, Steps
from lora_kit.layers.grouped_products import TORCH, GroupedKernel
from lora_kit.layers.nf4 import NF4Weight
from lora_kit.layers.products import FEW_ROWS, InParts, multiply
from lora_kit.plugin.choices import offered_classes

_NEEDS_PLUGIN = "needs the plugin `kernels`, which is switched off. See LORA_KIT_DISABLE_PLUGINS."


class Pass(NamedTuple):
    """A pass of the engine, with what it takes to run it again on other tokens."""

    segments: Sequence[Segment]
    cache: KeyValueCache | None
    run: Callable[[], Tensor]
    """The ordinary way: the states at the segments' rows, [rows, width]."""
    kind: Callable[[], Hashable]
    """Equal for passes that run the same operations on the same buffers. Running one can change it."""
    moves: int
    """How often the adapters' buffers were replaced."""
    adapters: Callable[[], NDArray[np.int64]]
    """[2, tokens]: numbers for each token's adapter, and for its stacked one."""
    run_batch: Callable[[Batch, Tensor], Tensor]
    """A pass of that kind on another batch, given its `adapters` on the device."""


class Kernels:
    """The plain path. The `kernels` hook names a subclass, of which each model gets one once its weights are read.

    `device` is the least capable of the model's.
    """

    steps: Steps = EAGER
    grouped: GroupedKernel = TORCH
    names: Sequence[str] = ()
    """What to announce."""
    version = 0
    """Raise it to be asked for each `product` again."""

    def __init__(self, model: Any = None, device: torch.device | None = None) -> None:
        if model and model.settings.compile and type(self) is Kernels:
            raise LoraKitError(f"--compile {_NEEDS_PLUGIN}")

    @classmethod
    def choose_attention(cls, wanted: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
        """The name of a kernel for --attention: sdpa, or one that `attention` has."""
        if wanted not in ("auto", "sdpa"):
            cls.attention(wanted)
        return "sdpa"

    @classmethod
    def attention(cls, name: str) -> Callable[..., Tensor]:
        """A function of query [tokens, heads, size]; key and value [keys, key heads, size]; a tuple of where each
        sequence's queries and keys start, in int32, and the most of each; and a causal flag.
        """
        raise LoraKitError(f"--attention {name} {_NEEDS_PLUGIN}")

    @classmethod
    def trials(cls, device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
        """For `doctor`: each one's name as `kernel`, its `status`, whether it is `chosen`, and any `reason`."""
        return []

    def products(
        self, weights: Sequence[Tensor | NF4Weight], biases: Sequence[Tensor | None], dtype: torch.dtype
    ) -> Callable[[Tensor], Sequence[Tensor]]:
        """As `product`, for the weights that take one input."""
        each = [self.product(weight, bias, dtype) for weight, bias in zip(weights, biases, strict=True)]
        return lambda x: [product(x) for product in each]

    def product(
        self, weight: Tensor | NF4Weight, bias: Tensor | None, dtype: torch.dtype
    ) -> Callable[[Tensor], Tensor]:
        """For decoding: a function from x [tokens, inputs] in `dtype` to its product with the weight, plus the bias."""
        if isinstance(weight, NF4Weight) or weight.dtype != dtype:
            return functools.partial(multiply, weight=weight, bias=bias)
        if not weight.is_cpu or dtype != torch.float32 or torch.get_num_threads() == 1:
            return lambda x: F.linear(x, weight, bias)
        in_parts = InParts(weight)

        def product(x: Tensor) -> Tensor:
            if x.shape[0] > FEW_ROWS:
                return F.linear(x, weight, bias)
            return in_parts(x) if bias is None else in_parts(x).add_(bias)

        return product

    def before_pass(self, tokens: int) -> None:
        """Called before each pass of an engine."""

    def before_training(self) -> None:
        """From now on, a product must round alike however many passes came before, or a resumed run would differ."""

    def replayer(self) -> Callable[[Pass], Tensor]:
        """What runs the passes that share one cache and one set of buffers."""
        return lambda given: given.run()


def kernels_type() -> type[Kernels]:
    """An installed plugin's comes before the built-in one."""
    return [Kernels, *offered_classes("kernels", Kernels)][-1]
