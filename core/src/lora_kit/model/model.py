"""A loaded model, with its adapters."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor, nn

from lora_kit.adapters import saving
from lora_kit.adapters.merging import merge_in_place
from lora_kit.adapters.plan import resolve_plan
from lora_kit.adapters.record import BaseRecord, Record
from lora_kit.adapters.stored import StoredAdapter
from lora_kit.common.errors import LoraKitError, name_some
from lora_kit.common.files import staged_folder
from lora_kit.common.hashing import content_digest
from lora_kit.common.progress import log
from lora_kit.data.reading import Conversation, parse_chat
from lora_kit.decoding.engine import generate_ids
from lora_kit.layers.weights import stored_name
from lora_kit.model.network import Network
from lora_kit.plugin.records import Loaded
from lora_kit.plugin.registry import InstalledBackbone
from lora_kit.settings import DecodeSettings, ModelSettings, Plan, TrainSettings, flag
from lora_kit.sources import Source
from lora_kit.sources.hub import locate
from lora_kit.sources.identity import config_values, weights_digest


@dataclass
class Notes:
    """What is known of an adapter besides its weights."""

    decoding: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None  # that it was loaded from
    run: tuple[Path, str | None] | None = None  # where this process trained it, and the hash of what that started from
    reference_of: Path | None = None  # the run that made it as its reference


class Model(Network):
    """Made by `lora_kit.load`. It holds any number of named adapters, and applies the active one."""

    def __init__(
        self,
        installed: InstalledBackbone,
        source: Source,
        loaded: Loaded,
        settings: ModelSettings,
        record: Record | None,
    ) -> None:
        super().__init__(installed, source, loaded, settings)
        base = Notes(record.decoding, record.training, source.folder) if record else Notes()
        self.notes: dict[str | None, Notes] = {None: base}  # None is the base, with any adapter that was merged into it
        self._merged = False

    @property
    def active_adapter(self) -> str | None:
        return self.adapters.active

    def add_adapter(self, name: str = "default", *, seed: int = 0, **plan: Any) -> None:
        """Add a fresh, trainable adapter and make it active. `plan` takes `rank`, `targets`, `layers`, `select`, ..."""
        layout = resolve_plan(Plan(**plan), self.sites)
        self.adapters.attach(name, layout, self.adapters.fresh_tensors(layout, seed), trainable=True)
        self.notes[name] = Notes()
        self.adapters.select(name)

    def load_adapter(
        self,
        source: str | os.PathLike[str] | StoredAdapter,
        name: str = "default",
        *,
        trainable: bool = True,
        allow_different_base: bool = False,
    ) -> None:
        """Load an adapter folder or Hub id and make it active. It loads whole, or the model stays as it was."""
        self.adapters.check_new_name(name)
        stored = source if isinstance(source, StoredAdapter) else StoredAdapter(locate(os.fspath(source)))
        layout, tensors = stored.fit(self.adapters, self.whole_tensor)
        if self.device.type != "meta":
            self.verify_base(stored, allow_different_base)
        self.adapters.attach(name, layout, tensors, trainable)
        self.notes[name] = Notes(stored.record.decoding, stored.record.training) if stored.record else Notes()
        self.notes[name].folder = stored.folder
        self.adapters.select(name)

    def save_adapter(self, folder: str | os.PathLike[str], name: str | None = None, *, dtype: Any = None) -> None:
        """Write an adapter, by default the active one, as a PEFT folder with a record. It replaces only an adapter."""
        name, path = self.adapters.named(name), Path(folder).expanduser()
        if path.is_file() or (others := {file.name for file in path.glob("*")} - set(saving.FILES)):
            held = "is a file" if path.is_file() else f"holds {name_some(sorted(others), 3)}"
            raise LoraKitError(f"{path} {held}, which saving would replace. Choose a new or empty folder.")
        self.check_saveable(name)
        layout, tensors = saving.export(self.adapters, name, TrainSettings(save_dtype=dtype).save_dtype)
        record = self.record(name).model_copy(update={"base": self.identity(), "adapter": layout})
        with staged_folder(path) as staging:
            saving.write_adapter(staging, self.adapters, record, tensors)

    def check_saveable(self, name: str | None = None) -> None:
        """Raise now for what would stop `save_adapter` whatever the adapter's values."""
        if self._merged:
            raise LoraKitError(
                "This base exists only in memory, since an adapter was merged into it, so nothing could load an "
                "adapter for it. Write it with `lora-kit merge`, and train on that."
            )
        saving.check_nothing_is_left_out(self.adapters, self.adapters.named(name))

    def set_adapter(self, name: str | None) -> None:
        """Make an adapter active, or with None none. What is frozen stays frozen."""
        self.adapters.select(name)

    @contextlib.contextmanager
    def using_adapter(self, name: str | None) -> Iterator[None]:
        """`set_adapter` for the length of a `with` block."""
        with self.adapters.using(name):
            yield

    def remove_adapter(self, name: str) -> None:
        self.adapters.remove(name)
        del self.notes[name]

    def adapter_parameters(self, name: str | None = None) -> dict[str, nn.Parameter]:
        """The parameters of an adapter, by default the active one, each once."""
        return self.adapters.parameters(self.adapters.named(name))

    def merge_adapter(self) -> None:
        """Add the model's one adapter into its weights, in float32, and remove it."""
        name = self.adapters.named(None)
        if self.settings.quantize:
            raise LoraKitError(
                "Merging into 4-bit weights would lose the adapter. Run `lora-kit merge`, then quantise."
            )
        if self.sites.split:
            raise LoraKitError("This model is split over processes. Merge with `lora-kit merge`, in one process.")
        if others := [other for other in self.adapters.layouts if other != name]:
            raise LoraKitError(
                f"Merging would change the base under {name_some(others)}. Remove the other adapters first."
            )
        merge_in_place(self.adapters, name)
        decoding, merged = self.record(name).decoding, self.notes.pop(name)
        self.notes[None], self._merged = Notes(decoding, merged.training, merged.folder), True

    def generate(self, prompts: Sequence[str | Sequence[Mapping[str, Any]]], **options: Any) -> list[str]:
        """Strings or chats -> answers. `options` are those of `lora-kit generate`, such as `max_new_tokens`."""
        if isinstance(prompts, str):
            raise LoraKitError("generate takes a list of prompts. Put this one in a list.")
        chats = [[{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt for prompt in prompts]
        places = [f"Prompt {number}" for number in range(1, len(chats) + 1)]
        ids = [
            self.chat.prompt_ids(Conversation(at, parse_chat(chat, at))) for at, chat in zip(places, chats, strict=True)
        ]
        return [self.chat.answer_text(answer) for answer in self.generate_ids(ids, **options)]

    def generate_ids(self, prompts: Sequence[ArrayLike], **options: Any) -> list[list[int]]:
        """Lists of token ids -> the ids that follow each, up to and with its first end token."""
        settings, checked = self.decoding(**options), [self.checked_ids(prompt) for prompt in prompts]
        answers: list[list[int]] = []
        for start in range(0, len(checked), settings.batch_size):
            batch = checked[start : start + settings.batch_size]
            answers += generate_ids(self, batch, settings, range(start, start + len(batch)))
        return answers

    def decoding(self, **options: Any) -> DecodeSettings:
        """These options, completed from the active adapter's record, the base's and the backbone."""
        defaults = {**self.backbone.defaults, **self.record(self.active_adapter).decoding}
        for name in ("steps", "batch_size", "seed"):  # in a backbone's defaults, these are the training options
            defaults.pop(name, None)
        if options.get("steps"):  # a set number of passes
            defaults.pop("threshold", None)
        settings = DecodeSettings(**options).with_defaults(defaults)
        if not settings.temperature and (options.get("top_k") or options.get("top_p")):
            log.warning("--top-k and --top-p have no effect without a --temperature above 0.")
        return settings

    def record(self, name: str | None) -> Record:
        """How the model is to be used with this adapter."""
        blocks = self.backbone.pattern == "block-causal"
        usage = {
            "mask_token": self.mask_token,
            "template": self.chat.template,
            **({"block_size": self.block_size, "full_attention": self.pattern == "full"} if blocks else {}),
        }
        decoding = self.notes[None].decoding | self.notes[name].decoding
        return Record(backbone=self.backbone.name, usage=usage, decoding=decoding, training=self.notes[name].training)

    def whole_tensor(self, parameter: str) -> Tensor:
        """A base parameter. It comes from the checkpoint if this process holds only a part."""
        if parameter not in self.sites.split or self.device.type == "meta":
            return self.adapters.base_tensor(parameter)
        names = (stored_name(self.module, self.source, alias) for alias in self.sites.tied_to(parameter))
        return self.source.read(next(filter(None, names)))

    def identity(self) -> BaseRecord:
        """The base as its checkpoint holds it. The first call for a checkpoint reads all its weights."""
        return BaseRecord(
            source=self.source.name,
            revision=self.source.revision,
            layers=self.sites.layer_count,
            weights="merged in memory" if self._merged else weights_digest(self.source),
            config=self.config_values,
            vocabulary=self.chat.vocabulary.fingerprint,
            supplied=self.settings.supplied(),
        )

    def origin(self) -> dict[str, Any]:
        """For what is stored on this model's behalf. `load(model, **options)` loads it again, and `base` and `adapter`
        are fingerprints that tell whether it is still the same.
        """
        name, base = self.active_adapter, self.identity()
        folder = name and self.notes[name].folder
        given = {key: getattr(self.settings, key) for key in ("quantize", "trust_remote_code", "allow_different_base")}
        options = {"backbone": self.backbone.name, "revision": base.revision, "dtype": str(self.dtype), **given}
        options |= {"adapter": folder and str(folder), "no_adapter": name is None, **self.record(name).usage}
        adapter = name and content_digest([self.adapters.tensors(name), self.adapters.layouts[name].model_dump()])
        return {
            "model": base.source,
            "options": options | base.supplied,
            "base": base.model_dump(include={"weights", "config", "vocabulary"}),
            "adapter": adapter,
        }

    @property
    def config_values(self) -> dict[str, Any]:
        return config_values(self._loaded.config_values or self.source.config)

    def verify_base(self, stored: StoredAdapter, allow_different_base: bool) -> None:
        if stored.record is None:
            log.warning(
                f"{stored.name} has no lora_kit.json. Its names and shapes fit, but its base could not be verified."
            )
            return
        if difference := stored.check_base(self.identity()):
            message = f"{stored.name} was trained on a different base: {self.source.name} differs in its {difference}."
            if not allow_different_base:
                raise LoraKitError(f"{message} Load it on {stored.base[0]} as it was, or pass --allow-different-base.")
            log.warning(message)
        ours, trained = ({"backbone": r.backbone, **r.usage} for r in (self.record(None), stored.record))
        for name, value in trained.items():
            if ours.get(name, value) != value:
                message = f"{stored.name} was trained with {flag(name)} {value}, and the model has {ours[name]}."
                if name not in self.settings.given():
                    raise LoraKitError(f"{message} Load the model with that value, or with the adapter as `adapter=`.")
                log.warning(message)
