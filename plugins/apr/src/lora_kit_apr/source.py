"""An `.apr` file as a checkpoint in the Hub's terms."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lora_kit import LoraKitError
from lora_kit.commands import log, read_json
from lora_kit.sources import Source, TensorInfo, tokenizer_as_folder
from lora_kit_apr import tokenizer
from lora_kit_apr.config import Metadata, expected_shape, read_config
from lora_kit_apr.container import Container, Entry
from lora_kit_apr.dtypes import KNOWN_CODES, decoder
from lora_kit_apr.names import EMBEDDING, HEAD, hub_name

_F32 = 0
_ADJACENT_PAIRS, _SPLIT_HALVES = 0, 2  # values of rope_type


class AprSource(Source):
    def __init__(self, path: Path, given: Mapping[str, Any]) -> None:
        self.name, self._path = str(path), path
        self._container = Container(path)
        self._metadata = Metadata(self._container, given)
        self._entries = self._model_entries()
        self.config = read_config(self._metadata, self._entries, given)
        is_tied = self._metadata.get("tie_word_embeddings", "tied_embeddings")
        if is_tied is False and HEAD not in self._entries:
            raise self._container.corrupt(f"its head is not tied, yet it has no {HEAD}")
        if is_tied and self._head_is_a_copy():
            del self._entries[HEAD]
        self.config["tie_word_embeddings"] = HEAD not in self._entries
        self._set_row_order(adjacent_pairs=self._stores_adjacent_pairs(given))
        self._tensors = {name: TensorInfo(self._shape(name, entry), path) for name, entry in self._entries.items()}

    def tensors(self) -> Mapping[str, TensorInfo]:
        return self._tensors

    def read(self, name: str) -> Tensor:
        entry = self._entries[name]
        decode = decoder(entry)
        assert decode
        with np.errstate(all="ignore"):
            values = decode(self._container.bytes_of(entry))
        self._container.release()
        if not values.isfinite().all():
            raise self._container.corrupt(f"{name} has values that are not finite")
        if self._has_adjacent_pairs and (".q_proj." in name or ".k_proj." in name):
            rows = values.view(self._tensors[name].shape[0], -1)  # [heads * size, inputs or 1]
            values = rows.unflatten(0, (-1, self.config["head_dim"] // 2, 2)).transpose(1, 2)
        return values.reshape(self._tensors[name].shape)

    def is_floating_point(self, name: str) -> bool:
        return True  # every dtype that is read decodes to floats

    def earlier_readings(self) -> Mapping[str, Source]:
        if self._has_adjacent_pairs or self._rope_type() != _ADJACENT_PAIRS:
            return {}
        earlier = copy.copy(self)
        earlier._set_row_order(adjacent_pairs=True)  # noqa: SLF001 - another of this class
        return {"with its query and key rows wrongly reordered": earlier}

    def tokenizer_folder(self) -> Path:
        return self._tokenizer_folder

    def tokenizer_settings(self) -> dict[str, Any]:
        return self._tokenizer_settings

    @functools.cached_property
    def _tokenizer_settings(self) -> dict[str, Any]:
        settings = tokenizer.settings(self._metadata)
        if "chat_template" not in settings:
            log.warning(
                f"{self._path} has no chat template, so by default chats are written with 'User:' and 'Assistant:'. "
                "For a chat model, give --tokenizer the original model's folder or Hub id."
            )
        return settings

    @functools.cached_property
    def _tokenizer_folder(self) -> Path:
        beside = self._path.with_suffix(".tokenizer.json")
        contents = tokenizer.embedded(self._metadata, self.config["model_type"])
        if contents is None and not beside.exists():
            raise LoraKitError(
                f"{self._path} has no embedded vocabulary with merges, and there is no {beside}. "
                "Put the model's tokenizer.json there, or give --tokenizer."
            )
        return tokenizer_as_folder(contents or read_json(beside), self.tokenizer_settings())

    def _model_entries(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for name, entry in self._container.entries.items():
            if name.startswith("__training__."):  # an optimiser's state
                continue
            if hub_name(name) == HEAD and not entry.length:  # how the importer can mark a tied head
                continue
            if entry.code not in KNOWN_CODES:
                raise LoraKitError(
                    f"In {self._path}, {name!r} has the dtype {entry.code}, which is not read. "
                    "Export the model as F32, F16, BF16, Q4_K, Q6_K, or aprender's own 4 or 8 bits."
                )
            if decoder(entry) is None:
                raise self._container.corrupt(f"{name!r} has {entry.length:,} bytes, which do not fit its shape")
            if entries.setdefault(hub_name(name), entry) is not entry:
                raise self._container.corrupt(f"it has {hub_name(name)!r} under two names")
        return entries

    def _head_is_a_copy(self) -> bool:
        head, embedding = self._entries.get(HEAD), self._entries[EMBEDDING]
        if head is None or (head.code, head.length) != (embedding.code, embedding.length):
            return False
        pieces = (np.array_split(self._container.bytes_of(entry), 64) for entry in (head, embedding))
        same = all(map(np.array_equal, *pieces))
        self._container.release()
        return same

    def _set_row_order(self, adjacent_pairs: bool) -> None:
        self._has_adjacent_pairs = adjacent_pairs
        self.interpretation = adjacent_pairs, self.config["head_dim"], HEAD in self._entries

    def _rope_type(self) -> int | None:
        stated = next((value for value in self._metadata.every("rope_type") if not isinstance(value, str)), None)
        if stated not in (None, _ADJACENT_PAIRS, _SPLIT_HALVES) or self.config["head_dim"] % 2:
            raise self._metadata.problem(f"has rope_type={stated!r:.40} on heads of {self.config['head_dim']}")
        return stated

    def _stores_adjacent_pairs(self, given: Mapping[str, Any]) -> bool:
        """The safetensors importer writes rope_type 0 too, yet keeps the Hub's order. Only GGUF's rows differ."""
        stated, own = self._rope_type(), self._container.metadata
        is_from_gguf = (
            "token_embd.weight" in self._container.entries
            or str(own.get("original_format")).lower() == "gguf"
            or "tokenizer.model" in own
        )
        if stated is None and is_from_gguf and self.config["model_type"] == "llama":
            log.warning(
                f"{self._path} comes from GGUF and has no rope_type, so it is read as split halves. If its answers are "
                'garbled, give --model-config a file with {"rope_type": 0}.'
            )
        return stated == _ADJACENT_PAIRS and (is_from_gguf or given.get("rope_type") == _ADJACENT_PAIRS)

    def _shape(self, name: str, entry: Entry) -> tuple[int, ...]:
        """entrenar, which writes F32, guesses its shapes. Any other writer's are kept, to be checked on loading."""
        expected = expected_shape(name, self.config, entry.values)
        is_guessed = entry.code == _F32 and entry.shape[-1:] == (self.config["hidden_size"],)
        return expected if is_guessed or len(entry.shape) != len(expected) else entry.shape
