"""Adds adapters that only some tokens take, on top of the active one."""

from pathlib import Path

from lora_kit.adapters import AdapterLayout, StoredAdapter, resolve_plan
from lora_kit.adapters.record import Beneath
from lora_kit.adapters.stored import CONFIG
from lora_kit.common import LoraKitError, digest
from lora_kit.model.records import verify_base
from lora_kit.network.targets import TargetMap
from lora_kit.parts import ModelParts
from lora_kit.settings import Plan
from lora_kit.sources.hub import locate


def stacked_layout(plan: Plan, targets: TargetMap) -> AdapterLayout:
    """The rows of any new tokens are left to the adapter beneath."""
    layout = resolve_plan(plan, targets)
    shared = tuple(keys for keys in layout.shared if keys[0] not in map(layout.rows_key, layout.token_rows))
    layout = layout.model_copy(update={"token_rows": {}, "shared": shared})
    layout.check_stackable(targets)
    return layout


def add_fresh(parts: ModelParts, name: str, layout: AdapterLayout, seed: int) -> None:
    adapters = parts.adapters
    adapters.attach(name, layout, adapters.fresh_tensors(layout, seed, parts.base_tensor), trainable=True)
    adapters.mark_stacked(name, adapters.as_beneath())


def add_stored(parts: ModelParts, source: str) -> str:
    """Its name. It is read again only if its folder was saved again."""
    adapters, path = parts.adapters, Path(source).expanduser()
    if source in adapters.stacked():
        return source
    name = f"stacked-{digest(str(path.resolve()) if path.exists() else source)[-12:]}"
    saved = (path / CONFIG).stat().st_mtime_ns if (path / CONFIG).exists() else None
    if name not in adapters.layouts or adapters.histories[name].saved != saved:
        _attach(parts, StoredAdapter(locate(source)), name)
        adapters.histories[name].saved = saved
    compared, now = adapters.histories[name].compared, adapters.histories[adapters.active]
    if now not in compared and parts.network.device.type != "meta":
        compared.add(now)
        before = adapters.histories[name].beneath
        if before and before.digest != adapters.as_beneath().digest:
            parts.network.targets.warn_once(
                f"{source} was trained on top of {before}, which is not what lies beneath it now. The answers are "
                "unchanged, but it may draft worse. For its full gain, train it on the model as it is used."
            )
    return name


def _attach(parts: ModelParts, stored: StoredAdapter, name: str) -> None:
    """One without a record is taken to be for the bare base."""
    adapters, record = parts.adapters, stored.record
    if record and not record.stacked_on:
        raise LoraKitError(f"{stored.name} is an ordinary adapter, which cannot draft. Give it as MODEL or --adapter.")
    layout, tensors = stored.fit(adapters, parts.base_tensor)
    layout.check_stackable(adapters.targets)
    comes_with_base = parts.source.folder and parts.source.folder.resolve() in stored.folder.parents
    if parts.network.device.type != "meta" and (record or not comes_with_base):
        verify_base(parts, stored, parts.settings.allow_different_base)
    if name in adapters.layouts:
        adapters.remove(name)
    adapters.attach(name, layout, tensors, trainable=False)
    adapters.describe(name, record, stored.folder)
    adapters.mark_stacked(name, (record.stacked_on if record else None) or Beneath())
