"""Encodes a corpus into an index, in shards that can be resumed and shared out."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Unpack

from lora_kit import LoraKitError
from lora_kit.commands import (
    Inputs,
    ModelSettings,
    OutputFolder,
    ReadSettings,
    as_sources,
    progress,
    split_options,
    takes,
)
from lora_kit.processes import gather, on_main_process, process_count, rank, sync_errors
from lora_kit_retrieval.encoder import Encoder
from lora_kit_retrieval.index import MANIFEST, VERSION, Index, describe, encoder_changes, index_files
from lora_kit_retrieval.keywords import EncodeOptions
from lora_kit_retrieval.settings import EncoderSettings, IndexSettings
from lora_kit_retrieval.texts import read_texts, text_sources


@sync_errors()
@takes(ModelSettings, EncoderSettings, ReadSettings, IndexSettings)
def encode(
    model: str | os.PathLike[str], data: Any, output: str | os.PathLike[str], **options: Unpack[EncodeOptions]
) -> Index:
    """Encode a corpus into the folder `output`. `options` are those of `lora-kit retrieval encode`."""
    loading, encoding, reading, settings = split_options(
        options, ModelSettings, EncoderSettings, ReadSettings, IndexSettings
    )
    if loading.parallel not in (None, "ddp"):
        raise LoraKitError("Each process encodes its own shards, with a whole model. Leave out --parallel.")
    folder, sources, (part, parts) = Path(output).expanduser(), text_sources(data, "corpus"), _share(settings.part)
    files = index_files(folder)
    inputs = {"data": sources, "model": as_sources(model) if isinstance(model, str | os.PathLike) else []}
    on_main_process(lambda: _check_vacancy(files, settings, inputs | {"adapter": as_sources(loading.adapter)}))
    hasher, count = hashlib.sha256(), 0
    for document in read_texts(sources, reading):  # every row is checked before the model loads
        hasher.update(json.dumps(document).encode())
        count += 1
    encoder = Encoder.load(model, **loading.given(), **encoding.given())
    manifest = {
        "version": VERSION,
        "corpus": hasher.hexdigest(),
        "documents": count,
        "shard_size": settings.shard_size,
    }
    manifest["encoder"] = describe(encoder)
    with contextlib.ExitStack() as stack:
        on_main_process(lambda: stack.enter_context(files.locked(shared=bool(settings.part))))
        on_main_process(lambda: _begin(files, manifest, settings))
        index = Index(folder)
        _check_same_work(index, manifest)
        if settings.part:
            files.share(f"{part + 1}-of-{parts}")
        _encode_shards(index, files, encoder, read_texts(sources, reading), settings)
        gather(None)  # the lock is held until every process has written
    return index


def _encode_shards(
    index: Index, files: OutputFolder, encoder: Encoder, documents: Iterator[tuple[str, str]], settings: IndexSettings
) -> None:
    part, parts = _share(settings.part)
    mine = {shard for shard in index.missing() if shard % parts == part}
    mine = {shard for shard in mine if shard // parts % process_count() == rank()}
    with progress("Encoding shard", len(mine)) as advance:
        for shard in range(max(mine, default=-1) + 1):
            members = list(itertools.islice(documents, index.shard_size))
            if shard in mine:
                encoded = encoder.encode_passages([text for _, text in members], settings.token_budget)
                index.write(shard, members, encoded, files)
                advance()


def _check_vacancy(files: OutputFolder, settings: IndexSettings, inputs: Inputs) -> None:
    continues = settings.resume or bool(settings.part)
    if settings.overwrite and continues:
        raise LoraKitError("--overwrite would undo what --resume or the other parts rely on. Leave out one of them.")
    files.check_outside(inputs, only_if_ours=continues)
    if not files.recorded():
        files.check()
    elif not continues and not settings.overwrite:
        raise LoraKitError(f"{files.path} already holds an index. Finish it with --resume, or use --overwrite.")
    elif settings.overwrite:  # a shard that stayed would pass for one of the new index
        files.check([MANIFEST, *(path.name for path in files.path.glob("shard-??????.safetensors"))])


def _begin(files: OutputFolder, manifest: dict[str, Any], settings: IndexSettings) -> None:
    _check_vacancy(files, settings, {})  # again, now that the folder is locked
    if settings.overwrite:  # a kill here leaves an index that lacks some shards
        files.delete(sorted(files.recorded(), key=lambda name: name == MANIFEST))
    if not (files.path / MANIFEST).exists():
        files.write_text(MANIFEST, json.dumps(manifest, indent=2, ensure_ascii=False) + "\n")


def _check_same_work(index: Index, manifest: dict[str, Any]) -> None:
    if index.manifest["corpus"] != manifest["corpus"]:
        before = "another corpus"
    elif index.shard_size != manifest["shard_size"]:
        before = f"--shard-size {index.shard_size}"
    elif changed := encoder_changes(index.manifest["encoder"], manifest["encoder"]):
        before = f"another encoder, which differs in its {changed[0]}"
    else:
        return
    raise LoraKitError(f"{index.folder} was begun with {before}. Use the same (see {MANIFEST}), or another --output.")


def _share(part: str | None) -> tuple[int, int]:
    """This part's number from 0, and how many there are."""
    if part is None:
        return 0, 1
    number, count = map(int, part.split("/"))
    if not 1 <= number <= count:
        raise LoraKitError(f"--part {part} is out of range. Count from 1/{count} to {count}/{count}.")
    return number - 1, count
