"""Adds adapters that only some tokens take, on top of the active one."""

import os
from pathlib import Path

from lora_kit.adapters import AdapterLayout, StoredAdapter, resolve_plan
from lora_kit.adapters.record import Beneath
from lora_kit.adapters.stored import CONFIG
from lora_kit.common import LoraKitError, digest, log
from lora_kit.common.logs import quiet
from lora_kit.model.records import verify_base
from lora_kit.network.targets import TargetMap
from lora_kit.parts import ModelParts
from lora_kit.settings import Plan
from lora_kit.sources.hub import locate


def stacked_layout(plan: Plan, targets: TargetMap) -> AdapterLayout:
    """The rows of any new tokens are left to the adapter beneath."""
    with quiet():  # its advice is to adapt experts too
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
    """Its name. It is read again only if its folder was saved again, and stays in use if that is gone or damaged."""
    adapters, path = parts.adapters, Path(os.path.expanduser(source))  # noqa: PTH111 - pathlib's raises on an unknown user
    if source in adapters.stacked():
        return source
    name = f"stacked-{digest(os.path.abspath(path))[-12:]}"  # noqa: PTH100 - a link that is gone keeps its name
    saved = (path / CONFIG).stat().st_mtime_ns if (path / CONFIG).exists() else None
    if name not in adapters.layouts or saved not in (None, adapters.histories[name].saved):
        try:
            _attach(parts, StoredAdapter(locate(source)), name)
        except LoraKitError as error:
            if name not in adapters.layouts:
                raise
            log.warning(f"{source} has changed, and the drafter that was read from it before stays in use: {error}")
        adapters.histories[name].saved = saved
    history, now = adapters.histories[name], adapters.histories[adapters.active]
    if now not in history.compared and parts.network.device.type != "meta":
        history.compared.add(now)
        if history.beneath and history.beneath.digest != (beneath := adapters.as_beneath()).digest:
            parts.network.targets.warn_once(
                f"{source} was trained with {history.beneath} beneath it, and now has {beneath}. Where the two models "
                "differ, it may save fewer passes. It changes no answer."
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
