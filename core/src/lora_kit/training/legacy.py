"""Which files in a folder are those of a run that lora-kit 0.1.0 wrote, which kept no list of them."""

import contextlib
import tomllib
from collections.abc import Iterator
from pathlib import Path

import tomli_w

from lora_kit.adapters import RECORD, read_record, saving
from lora_kit.adapters.record import checksum
from lora_kit.common import LoraKitError, digest, file_digest, read_json
from lora_kit.common.files import numbered
from lora_kit.common.metrics import METRICS
from lora_kit.settings import RUN_CONFIG, RUN_MARK

ROUNDS = "self-play.json"  # the state of any run in rounds, under the name that format version 1 gave it
_SEAL = "\n<!-- lora-kit rewrites this file unless it is edited: "  # of its model cards


def unrecorded_run(folder: Path) -> Iterator[Path]:
    """The files of a run with no record, as far as their own checksums and the run's marker vouch for them."""
    saved = _checkpoints(folder)
    yield from saved
    for adapter in (folder, folder / "best"):
        with contextlib.suppress(LoraKitError, OSError):
            record, weights = read_record(adapter), adapter / saving.WEIGHTS
            if record and (record.checksum == checksum(weights) or file_digest(weights) in saved.values()):
                yield from (adapter / name for name in saving.FILES)
    if not (folder / RUN_MARK).exists() and not ((folder / RECORD).exists() and (folder / METRICS).exists()):
        return
    yield from (folder / name for name in (RUN_MARK, "loss.png", ROUNDS))
    yield from (path for path in folder.glob(".lock") if not path.stat().st_size)
    with contextlib.suppress(OSError, ValueError):  # a comment, or another layout, shows an edit
        text = (folder / RUN_CONFIG).read_text("utf-8")
        yield from [folder / RUN_CONFIG] * (tomli_w.dumps(tomllib.loads(text)) == text)
    with contextlib.suppress(OSError):
        card, _, seal = (folder / "README.md").read_text("utf-8", "replace").rpartition(_SEAL)
        yield from [folder / "README.md"] * (seal == f"{digest(card)[:8]} -->\n")
    with contextlib.suppress(OSError, ValueError, TypeError):
        rounds = tomllib.loads((folder / RUN_CONFIG).read_text("utf-8")).get("rounds", 0) * (folder / ROUNDS).exists()
        for number, path in numbered(folder, "round").items():
            yield from (path / name for name in ("generations.jsonl", "held-out-generations.jsonl") if number <= rounds)


def _checkpoints(run_folder: Path) -> dict[Path, str]:
    """The files that checkpoints' own states vouch for, with their hashes."""
    found: dict[Path, str] = {}
    for folder in numbered(run_folder / "checkpoints", "step").values():
        with contextlib.suppress(LoraKitError, OSError):
            if (stored := read_json(folder / "state.json")).pop("digest", None) == digest(stored):
                hashes = {folder / name: each for name, each in stored["files"].items() if (folder / name).exists()}
                found |= {file: each for file, each in hashes.items() if file_digest(file) == each}
                found[folder / "state.json"] = ""
    return found
