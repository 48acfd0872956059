"""Reads a checkpoint's config.json, refusing by name what a model has not built."""

import math
import weakref
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from lora_kit.commands import LoraKitError, WarnOnce, name_some
from lora_kit.layers import Shape
from lora_kit.sources import Source, config_values

Value = TypeVar("Value", int, float, bool)
# A model is built twice: on the meta device, and for real.
_warners: weakref.WeakKeyDictionary[Source, WarnOnce] = weakref.WeakKeyDictionary()
_ALWAYS_READ = ("model_type", "max_position_embeddings")


class ConfigReader:
    """Reads a checkpoint's config strictly, and refuses by name what a model does not build."""

    def __init__(self, source: Source, backbone: str) -> None:
        self.values: Mapping[str, Any] = source.config
        self._where, self._backbone = f"The config of {source.name}", backbone
        self._source, self._read = source, set(_ALWAYS_READ)

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """A value that is not negative. It is required unless there is a default, which also stands for null."""
        value = self.values.get(key)
        self._read.add(key)
        if value is None and default is not None:
            return default
        is_number = isinstance(value, int | float) and (kind is bool or not isinstance(value, bool))
        if value is None or not is_number or not 0 <= value < math.inf or kind(value) != value:
            found = "lacks it" if value is None else f"has {value!r}"
            raise LoraKitError(
                f"The {self._backbone} backbone needs {key} ({kind.__name__}). {self._where} {found}. "
                "Fix config.json, or choose another --backbone."
            )
        return kind(value)

    def section(self, key: str) -> Self:
        """A reader of the table under a key, which is empty if the key is absent or null."""
        self._read.add(key)
        inner = type(self)(self._source, self._backbone)
        inner.values = self.values.get(key) or {}
        inner._where = f"{self._where.removesuffix(',')}, in {key},"  # noqa: SLF001 - another of this class
        if not isinstance(inner.values, dict):
            raise self.refusal(key)
        return inner

    def require(self, **allowed: tuple[Any, ...]) -> None:
        """Refuse each key unless it is absent, null or one of the given values."""
        self._read.update(allowed)
        for key, values in allowed.items():
            if self.values.get(key) not in (None, *values):
                raise self.refusal(key)

    def report_unread(self, *harmless: str) -> None:
        """Call it last, to warn of keys that are set, were not read, and may change the maths."""
        known = {*self._read, *harmless, *(key for key in self.values if key.endswith(("_version", "_token_id")))}
        unread = [key for key, value in config_values(self.values).items() if value and key not in known]
        if unread:
            _warners.setdefault(self._source, WarnOnce())(
                f"{self._where} has {name_some(unread)}, which the {self._backbone} backbone does not read. If that "
                "changes the model's maths, its outputs here are wrong."
            )

    def refusal(self, key: str) -> LoraKitError:
        return LoraKitError(
            f"{self._where} has {key}={self.values.get(key)!r}, which the {self._backbone} backbone does not "
            "implement. Use a checkpoint without it, or another --backbone."
        )

    def heads(self, heads_key: str, key_heads_key: str) -> tuple[int, int]:
        """The numbers of query heads and of key heads."""
        heads = self.get(heads_key, int)
        key_heads = self.get(key_heads_key, int, heads)
        if not heads or not key_heads or heads % key_heads:
            raise self.refusal(key_heads_key if heads else heads_key)
        return heads, key_heads

    def experts(self, count_key: str, per_token_key: str) -> tuple[int, int]:
        """The number of routed experts in a layer, and how many of them a token takes."""
        count, per_token = self.get(count_key, int), self.get(per_token_key, int)
        if not 0 < per_token <= count:
            raise self.refusal(per_token_key)
        return count, per_token

    def rope(self, *scalings: str) -> dict[str, Any]:
        """Rotary settings in any transformers version's spelling: `rope_theta`, `rope_type` and its values."""
        found = {"rope_theta": 10_000.0, "partial_rotary_factor": 1.0, "rope_type": "default"}
        self._read.update(found, ("rope_parameters", "rope_scaling"))
        found |= {key: self.values[key] for key in found if self.values.get(key) is not None}
        for key in ("rope_parameters", "rope_scaling"):
            if given := self.values.get(key):
                kind = given.get("rope_type", given.get("type")) if isinstance(given, dict) else None
                if kind not in ("default", *scalings) and (kind or not isinstance(given, dict) or "factor" in given):
                    raise self.refusal(key)
                if any(isinstance(value, dict) for value in given.values()):  # a table for each kind of layer
                    raise self.refusal(key)
                found |= {name: value for name, value in given.items() if value is not None}
                found["rope_type"] = kind or "default"
        if not isinstance(theta := found["rope_theta"], int | float) or not 1 < theta < math.inf:
            raise LoraKitError(f"{self._where} has rope_theta={theta!r}, which is not a number above 1. Fix it.")
        return found

    def shape(self, *scalings: str, inner_key: str = "intermediate_size") -> Shape:
        """The sizes, for a config that has them under Llama's keys. `scalings` are as for `rope`."""
        width = self.get("hidden_size", int)
        heads, key_heads = self.heads("num_attention_heads", "num_key_value_heads")
        return Shape(
            vocabulary=self.get("vocab_size", int),
            width=width,
            inner=self.get(inner_key, int),
            layers=self.get("num_hidden_layers", int),
            heads=heads,
            key_heads=key_heads,
            head_size=self.get("head_dim", int, width // heads),
            norm_eps=self.get("rms_norm_eps", float, 1e-6),
            rope_theta=float(self.rope(*scalings)["rope_theta"]),
            tied_head=self.get("tie_word_embeddings", bool, False),
        )
