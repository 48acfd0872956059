"""What core does for a plugin that leaves out `hidden_hook` or `checkpointing`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lora_kit.common import LoraKitError


class _ReachedHeadError(Exception):
    """Unwinds a forward pass before it computes logits."""


def capture_at_head(module: nn.Module, head_name: str) -> Callable[..., Tensor]:
    calls_its_head = True

    def stop(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        raise _ReachedHeadError(arguments[0])

    def hidden(**inputs: Any) -> Tensor:
        nonlocal calls_its_head
        if calls_its_head:
            try:
                with module.get_submodule(head_name).register_forward_pre_hook(stop):
                    module(**inputs)
            except _ReachedHeadError as reached:
                return reached.args[0]
            calls_its_head = False
        output = module(**inputs, output_hidden_states=True)
        states = getattr(output, "decoder_hidden_states", None) or getattr(output, "hidden_states", None)
        if not states:
            raise LoraKitError(
                "The model neither calls its head nor returns hidden states. Its plugin needs hidden_hook."
            )
        return states[-1]

    return hidden


def checkpoint_blocks(module: Any, blocks: Iterable[str], options: Mapping[str, Any]) -> None:
    if getattr(module, "supports_gradient_checkpointing", False):
        # Early versions of transformers 5 have only the second name, and transformers 6 will have only the first.
        enable = getattr(module, "activation_checkpointing_enable", None) or module.gradient_checkpointing_enable
        enable(dict(options))
        # transformers checkpoints only the modules that are in training mode, which must not bring dropout with it.
        for child in module.modules():
            if getattr(child, "gradient_checkpointing", False):
                child.training = True
                for name, value in list(vars(child).items()):
                    if isinstance(value, float) and name.endswith(("dropout", "layerdrop")):
                        setattr(child, name, 0.0)
        return
    if not (found := [module.get_submodule(name) for name in blocks]):
        raise LoraKitError("This model has no list of blocks to recompute. Leave out --checkpointing.")
    for block in found:
        block.forward = functools.partial(checkpoint, block.forward, **options)
