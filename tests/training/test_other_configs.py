"""The configs, flags and objects of other tools."""

import tomllib

import pytest
import yaml
from peft import LoraConfig
from transformers import TrainingArguments

import lora_kit
import lora_kit_rl
from lora_kit import LoraKitError
from lora_kit.builtin.migrating.rules import translate
from support import ROOT, base, cli, toy_data

ORDINARY = {
    **{"torch_dtype": "bfloat16", "attn_implementation": "flash_attention_2", "model_revision": "main", "bf16": True},
    **{"use_peft": True, "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.05, "lora_target_modules": "all-linear"},
    **{"learning_rate": 1e-4, "num_train_epochs": 2, "max_steps": -1, "lr_scheduler_type": "constant_with_warmup"},
    **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "per_device_eval_batch_size": 1},
    **{"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}, "packing": True},
    **{"logging_steps": 5, "save_strategy": "steps", "save_steps": 50, "eval_strategy": "no", "do_eval": False},
    **{"optim": "adamw_torch", "adam_beta2": 0.999, "warmup_steps": 0, "warmup_ratio": 0.1, "report_to": "none"},
    **{"push_to_hub": False, "dataset_num_proc": 4, "max_seq_length": 128, "seed": 42},
}
OURS = {"dtype": "bfloat16", "rank": 4, "epochs": 2, "schedule": "constant", "batch_size": 6, "warmup": 0.1}


@pytest.fixture
def recipe(tmp_path):
    def write(**keys):
        places = {"model_name_or_path": base("dream"), "dataset_name": toy_data(tmp_path / "d.jsonl", 3)}
        places |= {"output_dir": tmp_path / "run"}
        (tmp_path / "trl.yaml").write_text(yaml.safe_dump({name: str(each) for name, each in places.items()} | keys))
        return tmp_path / "trl.yaml"

    return write


def taken(tmp_path):
    return tomllib.loads((tmp_path / "run/config.toml").read_text()).items()


@pytest.mark.parametrize("way", ["file", "flags", "python", "dict"])
def test_an_ordinary_recipe_runs_as_it_is(way, recipe, tmp_path, caplog):
    if way == "flags":
        flags = [word for name, value in ORDINARY.items() for word in (f"--{name}", value)]
        said = cli("train", "--config", recipe(), *flags).err
    elif way == "file":
        said = cli("train", "--config", recipe(**ORDINARY)).err
    else:
        lora_kit.train(config=recipe(**ORDINARY) if way == "python" else yaml.safe_load(recipe(**ORDINARY).read_text()))
        said = caplog.text
    (listed,) = (line for line in said.splitlines() if "need nothing" in line)
    assert taken(tmp_path) >= OURS.items() and "logging_steps" in listed and "lora_r" not in listed


@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        ("config-keys-one-by-one", {"batch_size": 32, "dtype": "bfloat16"}),
        ("config-trainer-values", {"epochs": 2, "schedule": "constant"}),
    ],
)
def test_cases(case, wanted, tmp_path):
    folder = ROOT / "tests/cases" / case
    cli(
        "train",
        base("dream"),
        "--data",
        folder / "rows.jsonl",
        "--config",
        folder / "recipe.yaml",
        "--output",
        tmp_path / "run",
    )
    assert taken(tmp_path) >= wanted.items()


def test_one_error_names_all_that_is_left(recipe, tmp_path):
    odd = {"adam_beta2": 0.95, "lr_scheduler_type": "polynomial", "push_to_hub": True, "eval_steps": 0.1, "colour": 1}
    said = cli("train", "--config", recipe(**ORDINARY | odd, weight_decay=-1), "--lora_rr", 2, succeeds=False).err
    assert all(f"\n  {name}: " in said for name in odd) and "--weight-decay cannot be" in said
    assert "--lora-rr: This option is unknown" in said and len(said) < 1500


def test_flags_overrule_the_file_in_either_spelling(recipe, tmp_path):
    config = recipe(lr=0.5, lora_r=2, max_steps=9, gradient_accumulation_steps=2, lr_scheduler_type="polynomial")
    flags = "--learning_rate 0.01 --rank 3 --epochs 1 --per_device_train_batch_size 5 --schedule linear"
    cli("train", "--config", config, *flags.split())
    assert taken(tmp_path) >= {"lr": 0.01, "rank": 3, "epochs": 1, "batch_size": 10, "schedule": "linear"}.items()


def test_trls_objects(recipe, tmp_path):
    recipe()
    arguments = TrainingArguments(str(tmp_path / "run"), max_steps=1, per_device_train_batch_size=2, use_cpu=True)
    adapter = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    lora_kit.train(base("dream"), tmp_path / "d.jsonl", config=arguments, peft_config=adapter, seed=1)
    wanted = {"lr": 5e-5, "schedule": "linear", "steps": 1, "rank": 2, "alpha": 8, "targets": ["q_proj"], "seed": 1}
    assert taken(tmp_path) >= wanted.items()
    with pytest.raises(LoraKitError, match=r"(?s)bias: .*rank_pattern: "):
        lora_kit.train(config=recipe(), peft_config=LoraConfig(bias="all", rank_pattern={"q_proj": 2}))
    with pytest.raises(LoraKitError, match="`data` is required"):
        lora_kit.train(base("dream"), config={"lr": 0.1})


def test_grpo_counts_prompts_and_plan_counts_its_gpus(recipe, tmp_path):
    keys = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 1}
    lora_kit_rl.grpo(config=recipe(**keys, num_generations=3, max_completion_length=2, reward_funcs=["regex:a"]))
    assert taken(tmp_path) >= {"batch_size": 2, "group_size": 3}.items()
    keys = {"per_device_train_batch_size": 1, "num_train_epochs": 8}
    assert [lora_kit.plan(config=recipe(**keys), gpu="H100", gpus=count).steps for count in (1, 4)] == [24, 6]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"use_peft": False, "lora_r": 8}, {"full": True}),
        ({"max_steps": 50, "num_train_epochs": 3, "save_steps": 0.1}, {"max_steps": 50, "save_every": 5}),
        (
            {"dataset_name": "a/b", "dataset_config": "c", "eval_strategy": "steps"},
            {"data": "a/b:c:train", "eval_data": "a/b:c:test"},
        ),
        (
            {"dataset_args": "a/b[train:90,test:10]+c/d"},
            {"data": ["a/b:train[:90]", "c/d"], "eval_data": ["a/b:train[90:100]"]},
        ),
        ({"batch_size": 2, "grad_accum_steps": 4}, {"batch_size": 8}),
        ({"resume_from_checkpoint": "True", "overwrite_output_dir": True}, {"resume": True}),
    ],
)
def test_rules(theirs, ours):
    known = "lr full save_every data eval_data batch_size resume overwrite".split()  # noqa: SIM905
    assert translate(theirs, {}, known)[::2] == (ours, {})


def test_callbacks_by_name_are_named_with_the_other_keys_and_functions_stay():
    known = {"callbacks"}
    assert translate({"callbacks": ["push_to_hub_revision"], "eos_token": "x"}, {}, known).problems.keys() == {
        "callbacks",
        "eos_token",
    }
    assert translate({"callbacks": [print]}, {}, known).options == {"callbacks": [print]}


@pytest.mark.parametrize(
    ("config", "keywords", "wanted"),
    [
        ("arguments", {"lr": 0.01, "warmup": 2, "steps": 1}, {"lr": 0.01, "warmup": 2, "steps": 1}),
        ({}, {"peft_config": LoraConfig(r=4), "rank": 2, "targets": ["q_proj"]}, {"rank": 2, "targets": ["q_proj"]}),
        ({"bf16": False, "fp16": True}, {"bf16": True}, {"dtype": "bfloat16"}),
        ({"bf16": False, "fp16": False}, {}, {"dtype": "float32"}),
        ({"use_peft": False}, {"peft_config": LoraConfig(r=4)}, {"rank": 4}),
        ({"use_peft": True, "lora_r": 8, "lora_alpha": 16}, {"full": True}, {"full": True}),
    ],
)
def test_keywords_overrule_objects_and_translated_keys(config, keywords, wanted, tmp_path):
    config = TrainingArguments(str(tmp_path / "other"), use_cpu=True) if config == "arguments" else config
    lora_kit.train(base("dream"), toy_data(tmp_path / "d.jsonl", 2), tmp_path / "run", config=config, **keywords)
    assert taken(tmp_path) >= wanted.items()


def test_a_list_with_spaces_follows_their_flag_for_the_model(tmp_path):
    places = "--model_name_or_path", base("dream"), "--dataset_name", toy_data(tmp_path / "d.jsonl", 2)
    cli("train", *places, "--output_dir", tmp_path / "run", "--lora_target_modules", "q_proj", "v_proj")
    assert taken(tmp_path) >= {"targets": ["q_proj", "v_proj"]}.items()


@pytest.mark.parametrize(
    ("theirs", "key"),
    [
        ({"dataset_name": __file__, "dataset_train_split": "train[:10]"}, "dataset_train_split"),
        ({"loss_type": "nll"}, "loss_type"),
        ({"shuffle_dataset": False}, "shuffle_dataset"),
        ({"peft_config": {"init_lora_weights": False, "use_qalora": False}}, "init_lora_weights"),
    ],
)
def test_a_key_that_would_change_the_result_is_not_dropped(theirs, key):
    assert translate(theirs, {}, {"data", "reference"}).problems.keys() == {key}
