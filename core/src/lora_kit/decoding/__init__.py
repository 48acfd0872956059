"""Generating answers. Subclass `Decoder`, and offer it through the `decoders` hook, to decode in your own way."""

from lora_kit.decoding.autoregressive import AutoregressiveDecoder
from lora_kit.decoding.decoder import Constraint, Decoder, Gaps, Request
from lora_kit.decoding.diffusion import BlockDecoder, CanvasDecoder
from lora_kit.decoding.engine import generate_in_order
from lora_kit.decoding.generation import Generation, Update
from lora_kit.decoding.sampler import Choice, Draw, TokenSampler
from lora_kit.parts import DecodingModel

__all__ = [
    "Decoder", "DecodingModel", "Request", "Choice", "TokenSampler", "Generation", "Update",
    "AutoregressiveDecoder", "BlockDecoder", "CanvasDecoder", "Constraint", "Gaps", "Draw", "generate_in_order",
]  # fmt: skip
