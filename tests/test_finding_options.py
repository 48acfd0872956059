"""Help, other tools' spellings, and what editors see."""

import inspect
import re
import runpy
import tomllib

import pytest
import typer

import lora_kit
import lora_kit_rl
from lora_kit import LoraKitError
from lora_kit.builtin.migrating import tables
from lora_kit.cli.app import build_app
from lora_kit.commands import ReadSettings
from lora_kit.objectives import Supervised
from lora_kit.settings import TrainSettings
from lora_kit.settings.spellings import ADVICE, SYNONYMS
from support import ROOT, base, cli, load, read_rows, toy_data

OURS = {"lr": 0.01, "rank": 3, "alpha": 5, "dropout": 0.1, "checkpointing": True, "targets": ["all"], "steps": 1}
THEIRS = {
    "learning_rate": 0.01,
    "lora_r": 3,
    "lora_alpha": 5,
    "lora_dropout": 0.1,
    "gradient_checkpointing": True,
    "target_modules": "all-linear",
    "max_steps": 1,
}


@pytest.mark.parametrize("way", ["dashes", "underscores", "config", "python"])
def test_other_tools_spellings_are_taken(way, tmp_path):
    data, output = toy_data(tmp_path / "rows.jsonl", 2), tmp_path / "run"
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in THEIRS.items()]
    (config := tmp_path / "trl.yaml").write_text("".join(f"{name}: {value}\n" for name, value in THEIRS.items()))
    if way == "python":
        lora_kit.train(base("dream"), data, output, **THEIRS)
    else:
        given = {
            "dashes": [each.replace("_", "-") for each in flags],
            "underscores": flags,
            "config": ["--config", config],
        }
        cli("train", base("dream"), "--data", data, "--output_dir", output, *given[way])
    assert tomllib.loads((output / "config.toml").read_text()).items() >= OURS.items()


def test_switches_and_lists_are_taken_as_transformers_parses_them(tmp_path):
    theirs = "--target_modules q_proj v_proj --use_rslora True --use_dora false --report_to none --max_steps 1"
    cli(
        "train",
        base("dream"),
        *theirs.split(),
        "--data",
        toy_data(tmp_path / "a.jsonl", 2),
        "--output",
        tmp_path / "run",
    )
    config = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert [config[name] for name in ("targets", "rslora", "dora", "report_to")] == [
        ["q_proj", "v_proj"],
        True,
        False,
        [],
    ]
    flags = ["--data", tmp_path / "a.jsonl", "--output", tmp_path / "dry", "--dry-run"]
    cli("train", *flags, "--target_modules", "q_proj", base("dream"))  # the last word is the model


@pytest.mark.parametrize("way", ["flag", "equals", "config", "python"])
def test_a_warmup_ratio_of_one_is_the_whole_run(way, tmp_path):
    data, output = toy_data(tmp_path / "rows.jsonl", 2), tmp_path / "run"
    (config := tmp_path / "trl.yaml").write_text("warmup_ratio: 1.0")
    given = {"flag": ["--warmup_ratio", "1.0"], "equals": ["--warmup-ratio=1"], "config": ["--config", config]}
    if way == "python":
        lora_kit.train(base("dream"), data, output, steps=4, lr=0.004, warmup_ratio=1.0)
    else:
        cli("train", base("dream"), "--data", data, "--output", output, "--steps", 4, "--lr", 0.004, *given[way])
    assert [line["lr"] for line in read_rows(output / "metrics.jsonl")] == pytest.approx([0.001, 0.002, 0.003, 0.004])
    assert "Resuming after step 4" in cli("train", "--config", output / "config.toml", "--resume").err


def test_a_warmup_ratio_never_counts_steps():
    assert "share of the run" in cli("train", "dream", "--warmup_ratio", 5, succeeds=False).err
    assert [TrainSettings(**{name: 1}).warmup for name in ("warmup", "warmup_steps")] == [1, 1]


def test_a_spelling_overrules_a_commands_own_default(tmp_path):
    options = {"learning_rate": 0.5, "num_generations": 2, "max_completion_length": 2, "max_steps": 1}
    lora_kit_rl.grpo(base("dream"), [{"prompt": "a"}], tmp_path, reward="regex:b", **options)
    config = tomllib.loads((tmp_path / "config.toml").read_text())
    assert [config[name] for name in ("lr", "group_size", "max_new_tokens", "batch_size")] == [0.5, 2, 2, 8]


def test_an_option_that_does_not_apply_gets_what_to_use():
    assert "--parallel fsdp" in cli("train", "dream", "--deepspeed", "zero3.json", succeeds=False).err
    with pytest.raises(LoraKitError, match=r"^Unknown option 'dtyp'. Did you mean 'dtype'\?.{,50}$"):
        lora_kit.load("dream", dtyp="fp32")
    with pytest.raises(LoraKitError, match="Use --quantize nf4"):
        lora_kit.load("dream", load_in_4bit=True)
    with pytest.raises(LoraKitError, match="r and rank are the same option"):
        load().add_adapter(r=2, rank=4)


def test_a_value_is_never_taken_for_an_option():
    options = ["--max-new-tokens", 3, "--dtype", "fp32"]
    answer = cli("generate", base("dream"), "--prompt", "--bf16", *options).out
    assert answer == load().generate(["--bf16"], max_new_tokens=3)[0] + "\n"


def test_the_tables_name_only_options_that_exist():
    commands = typer.main.get_command(build_app()).commands
    ours = {spelt for command in commands.values() for each in command.params for spelt in each.opts}
    advice = [*ADVICE.values(), *(text for _, text in tables.ONLY.values())]
    named = {"--" + name.replace("_", "-") for name in (*SYNONYMS, *tables.RENAMED) if name != "model"} | {
        *re.findall(r"--[\w-]+", " ".join(advice))
    }
    assert named <= ours


def test_help_has_the_usual_options_first_and_the_rest_under_headings():
    usual, _, rest = cli("train", "--help").out.partition("\nTraining:")
    assert all(f"\n  {name} " in usual for name in ("--data", "--lr", "--rank")) and usual.count("\n  --") < 20
    assert re.search(r"\nAdapter:\n(  .*\n)*  --alpha", rest)
    assert "\nTraining:" in cli("retrieval", "train", "--help").out


def test_the_commands_are_grouped_by_job():
    sections = dict(re.findall(r"\n(\w+):\n((?:  .*\n)+)", cli("--help").out))
    assert list(sections) == ["Options", "Prepare", "Train", "Use", "Measure", "Share", "Extend"]
    assert {*re.findall(r"(?m)^  (\S+)", sections["Train"])} >= {"train", "grpo", "retrieval", "train-drafter"}


def public_values():
    modules = runpy.run_path(ROOT / "tests/released/surface.py")["public_modules"]()
    values = [
        getattr(module, name) for module in modules for name in module.__all__ if "keywords" not in module.__name__
    ]
    return [value for value in values if getattr(value, "__module__", "").startswith("lora_kit")]


def test_every_public_function_says_what_it_does_and_takes():
    assert "\n    rank: LoRA rank." in lora_kit.train.__doc__
    assert "lr: Peak learning rate. Default: 2e-05." in lora_kit_rl.grpo.__doc__
    values = [value for value in public_values() if inspect.isclass(value) or inspect.isfunction(value)]
    assert [each.__name__ for each in values if not each.__doc__ or each.__doc__.startswith(f"{each.__name__}(")] == []
    members = [getattr(each, name) for each in values if inspect.isclass(each) for name in vars(each)]
    untyped = [
        each.__qualname__
        for each in filter(inspect.isroutine, values + members)
        if re.search(r"\*\*(options|plan): '?Any", str(inspect.signature(each) if hasattr(each, "__code__") else ""))
    ]
    assert untyped == []


def test_what_users_hold_has_a_short_repr(tmp_path):
    run = lora_kit.train(base("dream"), rows := [{"prompt": "a", "completion": "b"}] * 40, tmp_path, batch_size=2)
    engine = lora_kit.Engine(run.model)
    held = [run, run.model, engine, engine.add("a"), lora_kit.Prompts(run.model, rows, ReadSettings()), Supervised()]
    assert all(len(text) < 400 and " at 0x" not in text for text in map(repr, [*held, run.model.source]))
    assert repr(run.model).endswith("as dream in float32 on cpu, with adapters 'default' (active)>")


def test_repeated_flags_add_up_and_switches_overrule_a_config(tmp_path):
    data = toy_data(tmp_path / "data.jsonl", 6)
    (tmp_path / "c.toml").write_text("dora = true\n")
    command = (
        "train",
        base("dream"),
        "--data",
        data,
        "--output",
        tmp_path / "run",
        "--dry-run",
        "--config",
        tmp_path / "c.toml",
    )
    assert "3,584" in cli(*command, "--targets", "query", "--targets", "value", "--rank", 8, "--no-dora").out
    (tmp_path / "c.toml").write_text("[[select]]\nrank = 4\n")
    assert "--rank has no effect" in cli(*command, "--rank", 8).err
