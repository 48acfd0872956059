"""Generating answers. Subclass `Decoder`, and offer it through the `decoders` hook, to decode in your own way."""

from lora_kit.decoding.autoregressive import AutoregressiveDecoder
from lora_kit.decoding.decoder import Decoder, Request
from lora_kit.decoding.diffusion import BlockDecoder, CanvasDecoder
from lora_kit.decoding.generation import Generation, Update
from lora_kit.decoding.protocol import DecodingModel
from lora_kit.decoding.sampler import Choice, TokenSampler

__all__ = [
    "Decoder", "DecodingModel", "Request", "Choice", "TokenSampler", "Generation", "Update",
    "AutoregressiveDecoder", "BlockDecoder", "CanvasDecoder",
]  # fmt: skip
