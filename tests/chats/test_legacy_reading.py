"""--legacy-reading gives the examples that lora-kit 0.1.0 gave. That release wrote legacy_fingerprints.json."""

import json
from pathlib import Path

import pytest

from lora_kit.objectives import read_pairs
from lora_kit.settings import DataSettings
from support import ROOT, base, cli, load

ROWS = Path(__file__).with_name("legacy_rows.jsonl")  # synthetic, in every layout
FINGERPRINTS = json.loads(ROWS.with_name("legacy_fingerprints.json").read_text())


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_the_examples_are_the_releases(name):
    tokenizer = ROOT / "tests/cases" / name / "tokenizer"
    mask = "<s>" if name == "sentencepiece-space" else "~"
    options = {"tokenizer": tokenizer, "mask_token": mask} if tokenizer.exists() else {"template": name}
    for is_legacy in (True, False):
        model = load(legacy_reading=is_legacy, **options)
        stores = [
            read(model, [str(ROWS)], DataSettings(skip_bad_rows=True)) for read in (model.objective.read, read_pairs)
        ]
        assert ([store.fingerprint for store in stores] == FINGERPRINTS[name]) == is_legacy


def test_a_run_on_the_old_reading_resumes_only_with_the_option(tmp_path):
    run = (
        "train",
        base("dream"),
        "--data",
        ROOT / "tests/cases/turn-weight/rows.jsonl",
        "--output",
        tmp_path,
        "--steps",
        1,
    )
    cli(*run, "--legacy-reading")
    assert "the data (--data) is different" in cli(*run, "--resume", succeeds=False).err
    assert "Resuming after step 1" in cli(*run, "--resume", "--legacy-reading").err
