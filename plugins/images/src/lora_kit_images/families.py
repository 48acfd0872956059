"""What differs between the families that see: where their tower lies, and how a prompt frames an image."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Family(NamedTuple):
    token: str
    processor: str
    """The class, under `transformers.models`. transformers 5.17 asks for torchvision if it is taken from the top."""
    owner: str
    """The checkpoint's module that has the tower, the language model and `get_image_features`."""
    language_model: str
    """Its name within that."""
    frame: Callable[[Any, Mapping[str, Any]], str]
    """Given transformers' config and what the processor makes of an image, the image's text in a prompt."""
    inputs: tuple[str, ...]
    """What `get_image_features` takes of that."""
    call_options: Mapping[str, Any] = {}
    """For the processor."""


def _gemma_frame(_: Any, processed: Mapping[str, Any]) -> str:
    return "<|image>" + "<|image|>" * int(processed["num_soft_tokens_per_image"][0]) + "<image|>"


def _tiled_frame(config: Any, processed: Mapping[str, Any]) -> str:
    """Any tiles, a line for each row of them, and then the whole image."""
    side = processed["pixel_values"].shape[-1] // config.vision_config.patch_size // config.scale_factor
    edge, tile = "<fake_token_around_image>", "<image>" * side**2
    rows, columns = (range(1, int(processed[name][0][0]) + 1) for name in ("rows", "cols"))
    lines = ["".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) + "\n" for row in rows]
    return "".join(lines) + "\n" * bool(lines) + f"{edge}<global-img>{tile}{edge}"


_SMOLVLM = Family(
    token="<image>",
    processor="idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil",
    owner="model",
    language_model="text_model",
    frame=_tiled_frame,
    inputs=("pixel_values", "pixel_attention_mask"),
    call_options={"return_row_col_info": True},
)
FAMILIES = {
    "diffusion_gemma": Family(
        token="<|image|>",
        processor="gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil",
        owner="model.encoder",
        language_model="language_model",
        frame=_gemma_frame,
        inputs=("pixel_values", "image_position_ids"),
    ),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM._replace(processor="smolvlm.image_processing_pil_smolvlm:SmolVLMImageProcessorPil"),
}
