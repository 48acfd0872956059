"""One checkpoint's processor and tower, and the vectors that they have made."""

import copy
import functools
import pkgutil
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from lora_kit import LoraKitError
from lora_kit.commands import log, suggest
from lora_kit.layers import check_tensor_problems
from lora_kit.readers import Attachments, Row
from lora_kit.sources import Source
from lora_kit_images import pictures, rows
from lora_kit_images.families import Family
from lora_kit_images.pictures import ImageError, Picture
from lora_kit_images.spill import Spill

_KEPT_SIZES = 1024


class Images(Attachments):
    """Nothing is loaded before the first image needs it."""

    kind, columns = "image", rows.COLUMNS

    def __init__(self, family: Family, source: Source, options: Mapping[str, Any]) -> None:
        self.token, self._family, self._source, self._options = family.token, family, source, options
        self._frame_for = functools.lru_cache(_KEPT_SIZES)(self._frame)
        self._frames = weakref.WeakKeyDictionary[Picture, str]()
        self._encoded = weakref.WeakKeyDictionary[Picture, tuple[Callable[[], bytes], torch.dtype, int]]()
        self._spill, self._tower = Spill(), None
        if options:
            _ = self._processor  # which tries them

    def attach(self, row: Row, read: Callable[[Row], Row]) -> Row:
        found: dict[int, Picture] = {}

        def mark(given: object) -> str:
            picture = found[id(pictures.content(given))] = pictures.add(given, row)
            self.text(picture.key)  # so that what the processor refuses is blamed on its row
            return self.mark(picture.key)

        def light(value: object) -> object:
            if isinstance(value, list) and any(map(pictures.is_in_memory, value)):
                return list(map(light, value))
            return found.get(id(pictures.content(value)), value) if pictures.is_in_memory(value) else value

        standard = rows.with_marks(row, read, mark)
        for values in (row.fields, row.as_stored) if found else ():
            values.update({name: light(value) for name, value in values.items()})
        return standard

    def hold(self, key: int) -> Picture:
        return pictures.find(key)

    def text(self, key: int) -> str:
        if (picture := self.hold(key)) not in self._frames:
            self._frames[picture] = self._frame_for(picture.size)
        return self._frames[picture]

    def vectors(self, key: int, like: Tensor) -> Tensor:
        if (picture := self.hold(key)) not in self._encoded:
            made = self._encode(picture, like)
            data = made.cpu().view(torch.uint8).numpy().tobytes()
            self._encoded[picture] = self._spill.put(data) if picture.is_kept else lambda: data, made.dtype, len(made)
        read, dtype, count = self._encoded[picture]
        return torch.frombuffer(bytearray(read()), dtype=dtype).view(count, -1).to(like.device, like.dtype)

    def _frame(self, size: tuple[int, int]) -> str:
        """It depends on nothing but the size."""
        processor = self._processor
        try:
            return self._family.frame(self._config, self._process(processor, Image.new("RGB", size)))
        except (ValueError, ArithmeticError) as error:
            problem = f"has an image of {size[0]} by {size[1]} pixels, which the processor refuses ({_reason(error)})"
            raise ImageError(f"{problem}. Crop or pad it.") from None

    def _process(self, processor: Any, image: Image.Image) -> Mapping[str, Any]:
        return processor([[image]], return_tensors="pt", **self._family.call_options)

    @torch.no_grad()
    def _encode(self, picture: Picture, like: Tensor) -> Tensor:
        """[tokens, width]"""
        tower = self._tower = self._tower or self._load_tower(like)
        processed = self._process(self._processor, picture.open())
        inputs = {name: processed[name].to(like.device) for name in self._family.inputs if name in processed}
        found = tower.to(like.device).get_image_features(**inputs, return_dict=True).pooler_output
        vectors = torch.cat([each.reshape(-1, each.shape[-1]) for each in found])  # a tensor, or one for each image
        if len(vectors) != (count := self.text(picture.key).count(self.token)):
            raise LoraKitError(
                f"The tower of {self._source.name} makes {len(vectors)} vectors of an image that has {count} tokens. "
                "Check --processor-options."
            )
        return vectors

    @functools.cached_property
    def _config(self) -> Any:
        from transformers import CONFIG_MAPPING

        if (kind := self._source.config["model_type"]) not in CONFIG_MAPPING:
            raise LoraKitError(f"This version of transformers has no vision tower for {kind}. Upgrade it.")
        return CONFIG_MAPPING[kind].from_dict(copy.deepcopy(self._source.config))

    @functools.cached_property
    def _processor(self) -> Any:
        """Pillow's, which needs no torchvision, and gives the same pixels everywhere."""
        kind, source = pkgutil.resolve_name(f"transformers.models.{self._family.processor}"), self._source
        try:
            own = kind.from_pretrained(source.folder).to_dict()
        except (OSError, TypeError, ValueError) as error:
            raise LoraKitError(
                f"{source.name} has no usable settings for its image processor. Copy preprocessor_config.json or "
                "processor_config.json from the model that it was made from."
            ) from error
        for name in self._options.keys() - own.keys():
            raise LoraKitError(
                f"--processor-options sets '{name}', which the image processor does not have.{suggest(name, own)} "
                "Correct it, or leave it out."
            )
        try:
            self._process(processor := kind.from_dict(own | dict(self._options)), Image.new("RGB", (64, 64)))
        except Exception as error:  # a wrong setting can raise anything
            raise LoraKitError(f"The image processor fails ({_reason(error)}). Check --processor-options.") from error
        return processor

    def _load_tower(self, like: Tensor) -> Any:
        from accelerate import init_empty_weights
        from transformers import AutoModel

        family, source = self._family, self._source
        log.info(f"Loading the vision tower onto {like.device} ...")
        # A pass may be in inference mode, and must not move the random state that its dropout follows.
        with torch.inference_mode(False), torch.random.fork_rng([]):
            with init_empty_weights(include_buffers=False):  # only the model can compute its buffers
                tower = AutoModel.from_config(self._config).get_submodule(family.owner.partition(".")[2])
            delattr(tower, family.language_model)
            wanted = {f"{family.owner}.{name}": each for name, each in tower.state_dict().items()}
            stored = {name: info.shape for name, info in source.tensors().items() if name in wanted}
            shapes = [
                (name, shape, wanted[name].shape) for name, shape in stored.items() if shape != wanted[name].shape
            ]
            check_tensor_problems(source, sorted(wanted.keys() - stored.keys()), (), shapes)
            values = {name.removeprefix(f"{family.owner}."): source.read(name).to(like.dtype) for name in wanted}
            tower.load_state_dict(values, assign=True)
            return tower.eval().requires_grad_(False)


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
