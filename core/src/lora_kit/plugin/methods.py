"""Ways to train and to decode, and the ones that each attention pattern implies."""

import pkgutil
from typing import Any, Literal, NamedTuple

from lora_kit.common import LoraKitError

Pattern = Literal["full", "causal", "block-causal", "open-block", "encoder-decoder"]
Noise = Literal["mask", "tokens"]


class Method(NamedTuple):
    """An objective, decoder or constraint on offer. Give classes as `module:name`, to import them only on use."""

    name: str
    """What --decoder takes, or what checkpoints store for an objective. So never change it."""
    target: str | type
    """A subclass of `lora_kit.objectives.Objective`, or of `Decoder` or `Constraint` in `lora_kit.decoding`."""
    options: str | type | None = None
    """Its own options, which become flags: a subclass of `Settings` for an objective, whose class is then called with
    them, or of `DecodeSettings` for the others. Their module must not import torch.
    """
    default: bool = False
    """Whether this decoder is taken when the user names none."""
    chosen_by: str | None = None
    """One of its options. Giving that takes the constraint, or the decoder with no need for --decoder."""


def imported(target: str | type) -> Any:
    try:
        return pkgutil.resolve_name(target) if isinstance(target, str) else target
    except (ImportError, AttributeError, ValueError) as error:
        raise LoraKitError(f"A plugin names {target}, which cannot be imported ({error}). Reinstall it.") from error


def built_in(name: str) -> Any:
    """What does the work of a public member that no run needs, and that the kernel therefore leaves to builtin/."""
    return imported(f"lora_kit.builtin.{name}")


class Defaults(NamedTuple):
    noise: Noise | None
    objective: Method
    decoder: Method | None


_NEXT_TOKEN = Method("Supervised", "lora_kit.objectives:Supervised")
_MASKED = _NEXT_TOKEN._replace(options="lora_kit.settings:NoiseSettings")
_AUTOREGRESSIVE = Method("autoregressive", "lora_kit.decoding:AutoregressiveDecoder")
DEFAULTS: dict[str, Defaults] = {
    "full": Defaults("mask", _MASKED, Method("confidence", "lora_kit.decoding:CanvasDecoder")),
    "block-causal": Defaults("mask", _MASKED, Method("confidence", "lora_kit.decoding:BlockDecoder")),
    "open-block": Defaults("mask", _MASKED, None),
    "causal": Defaults(None, _NEXT_TOKEN, _AUTOREGRESSIVE),
    "encoder-decoder": Defaults(None, _NEXT_TOKEN, _AUTOREGRESSIVE),
}
