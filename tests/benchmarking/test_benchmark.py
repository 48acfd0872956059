"""The command and its refusals, on toys and local tasks."""

import functools
import json
import math
import os
import re
import typing
from types import SimpleNamespace
from unittest import mock

import pytest
from lm_eval.api.instance import Instance

import lora_kit
import lora_kit_lm_eval
from local_tasks import KINDS, ROWS, compare, responses, write_task
from lora_kit import LoraKitError
from lora_kit_lm_eval.presets import PRESETS, preset_options
from lora_kit_lm_eval.settings import RunSettings
from parallel.launching import torchrun
from support import REFERENCE, ROOT, base, cli, load, load_adapted, randomize, read_rows, slow

pytestmark = pytest.mark.xdist_group("lm-eval")  # which takes seconds to import
DREAM = base("dream"), "--adapter", REFERENCE / "dream/adapter"


@pytest.fixture
def never_loads(monkeypatch):
    monkeypatch.setattr(lora_kit, "load", lambda *_, **__: pytest.fail("The model was loaded."), raising=False)


@pytest.fixture
def only_own_tasks(monkeypatch):
    """Reading lm-eval's own thousands takes longer than all these tests."""
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(
        "lora_kit_lm_eval.tasks.TaskManager", lambda **options: TaskManager(**options | {"include_defaults": False})
    )


def asking(*arguments):
    return SimpleNamespace(args=arguments)


def test_the_base_and_the_adapter_in_one_run(folder, run, tmp_path):
    output, path = tmp_path / "new/results.json", tmp_path / "predictions.jsonl"
    tasks = "--tasks", "suite,write", "--include-path", folder, "--draws", 4, "--num-fewshot", 2, "--limit", 3
    printed = cli("benchmark", *DREAM, *tasks, "--compare-base", "--output", output, "--predictions", path).out
    results, lines = json.loads(output.read_text()), read_rows(path)
    found = {name: responses(line for line in lines if line["model"] == name) for name in ("base", "adapter")}
    assert min(compare(found["base"], found["adapter"])[0]) > 1e-3
    for name, model in (("base", load("dream")), ("adapter", load_adapted("dream"))):
        alone = run(model, ["write", "suite"], num_fewshot=2, limit=3, predictions=path)
        assert responses(read_rows(path)) == found[name]
        assert sorted(map(str, alone["scores"])) == sorted(str(s) for s in results["scores"] if s["model"] == name)
    header, *table = (line.split() for line in printed.splitlines())
    assert header[-5:] == ["base", "stderr", "adapter", "stderr", "change"]
    assert {row[0] for row in table} == {"suite", "choose", "continue", "write"}
    assert all(float(row[-1]) == pytest.approx(float(row[-3]) - float(row[-5]), abs=2e-4) for row in table)
    assert (results["format"], results["version"], results["complete"]) == ("lora-kit benchmark", 1, True)
    assert results["model"]["adapter"] == load_adapted("dream").origin()["adapter"]
    scored, written = results["runs"][0]["tasks"]["choose"], results["runs"][-1]["tasks"]["write"]
    assert (scored["likelihood"]["draws"], scored["num_fewshot"], scored["config"]["doc_to_choice"]) == (
        4,
        2,
        "choices",
    )
    assert [written["decoding"][name] for name in ("max_new_tokens", "threshold", "stop")] == [
        8,
        0.9,
        ["Question:", "e"],
    ]


@pytest.mark.parametrize("name", ["llada2", *slow("nemotron", "sdar", "llada_moe", "bert", "t5", "gpt2")])
def test_every_kind_of_task_runs_as_a_chat(name, run, toys):
    model = load(toys(name))
    results = run(model, list(KINDS), limit=2, apply_chat_template=True, num_fewshot=1, system="Add.")
    assert [(each["likelihoods"], each["answers"]) for each in results["runs"]] == [(6, 0), (2, 0), (2, 0), (0, 2)]
    assert results["scores"] and all(math.isfinite(score["value"]) for score in results["scores"])


def test_the_class_answers_as_the_model_does():
    model = load_adapted("dream")
    lm = lora_kit_lm_eval.LoraKitLM(model, add_bos_token=True, add_eos_token=True, guidance=0.5, draws=3, steps=2)
    encode = functools.partial(model.tokenizer.encode, add_special_tokens=False)
    prompt, end = [model.tokenizer.bos_token_id, *encode("Say:")], model.chat.end_id
    (wanted,) = model.log_likelihood([prompt], [encode(" it is")], suffix=[end], guidance=0.5, draws=3)
    assert lm.loglikelihood([asking("Say: ", "it is"), asking("Say:", "")]) == [(wanted.value, False), (0.0, True)]
    (ids,) = model.generate_ids([prompt], max_new_tokens=6, guidance=0.5, steps=2)
    assert lm.generate_until([asking("Say:", {"max_gen_toks": 6})]) == [model.tokenizer.decode(ids, True)]


def test_a_chat_is_in_the_models_template_and_can_stay_open():
    model = load("llada2")
    lm, chat = lora_kit_lm_eval.LoraKitLM(model), [{"role": "user", "content": "1 + 1?"}]
    write = functools.partial(model.tokenizer.apply_chat_template, tokenize=False)
    assert lm.apply_chat_template(chat) == write(chat, add_generation_prompt=True)
    chat.append({"role": "assistant", "content": "It is"})
    assert lm.apply_chat_template(chat, add_generation_prompt=False) == write(chat, continue_final_message=True)


def test_rolling_windows_fit_a_diffusion_model_and_score_each_token_once():
    model, text = load("llada"), "one two three four five six seven"
    with mock.patch.object(model, "log_likelihood", wraps=model.log_likelihood) as spy:
        lm = lora_kit_lm_eval.LoraKitLM(model, max_length=6, draws=2)
        total, empty = lm.loglikelihood_rolling([asking(text), asking("")])
    prompts, answers = spy.call_args.args
    assert [token for answer in answers for token in answer] == model.tokenizer.encode(text)
    assert {len(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True)} == {6}
    assert (total, empty) == (sum(each.value for each in model.log_likelihood(prompts, answers, draws=2)), 0)


def test_lm_evals_own_interface_takes_the_class_by_name(folder, run, monkeypatch):
    import lm_eval
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    assert lm_eval.api.registry.get_model("lora-kit") is lora_kit_lm_eval.LoraKitLM
    manager = TaskManager(include_path=folder, include_defaults=False)
    arguments = {"model_args": f"pretrained={base('llada')},draws=4", "device": "cpu", "batch_size": 2}
    theirs = lm_eval.simple_evaluate(model="lora-kit", tasks=["read"], task_manager=manager, **arguments)
    assert theirs["results"]["read"]["bits_per_byte,none"] == run(base("llada"), "read")["scores"][0]["value"]
    assert theirs["config"]["lora_kit"]["options"]["draws"] == 4


@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        ({"batch_size": "auto"}, 16),
        ({"batch_size": "auto:4", "max_batch_size": 3}, 3),
        ({"batch_size": "auto", "max_batch_size": 64}, 16),
        ({"batch_size": "8", "max_batch_size": 3}, 8),
    ],
)
def test_lm_evals_batch_sizes(arguments, size, folder, monkeypatch):
    import lm_eval
    from lm_eval.tasks import TaskManager

    assert lora_kit_lm_eval.LoraKitLM  # whose import registers it
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    manager = TaskManager(include_path=folder, include_defaults=False)
    with mock.patch.object(lora_kit, "answer_all", wraps=lora_kit.answer_all) as spy:
        found = lm_eval.simple_evaluate(
            "lora-kit", f"pretrained={base('dream')}", ["write"], limit=1, task_manager=manager, **arguments
        )
    assert spy.call_args.args[2].batch_size == size and found["config"]["lora_kit"]["counts"]["answers"] == 1


@pytest.mark.parametrize("options", [{"batch_size": "auto:x"}, {"batch_size": "auto", "max_batch_size": 0}])
def test_a_bad_batch_size_is_refused(options, never_loads):
    with pytest.raises(LoraKitError, match=r"batch.size cannot be"):
        lora_kit_lm_eval.LoraKitLM(base("dream"), **options)


@pytest.mark.parametrize(
    ("conversion", "options"),
    [
        ({"backbone": "diffusion"}, {"steps": 2, "guidance": 0.5, "add_eos_token": True}),
        ({"add_tokens": "Question"}, {}),
    ],
    ids=["converted", "new tokens"],
)
def test_the_base_is_the_model_that_the_user_began_with(conversion, options, unmasked, run, tmp_path, caplog):
    source, path = unmasked("llama", False), tmp_path / "p.jsonl"
    model = load(source, **conversion)
    model.add_adapter()
    randomize(model)
    results = run(model, "choose,write", limit=2, compare_base=True, predictions=path, **options)
    compared = responses(line for line in read_rows(path) if line["model"] == "base")
    alone = run(load(source), "choose,write", limit=2, predictions=path)
    assert compared == responses(read_rows(path))
    assert [each["origin"] for each in results["runs"]] == [alone["model"], results["model"]] * 2
    if options:
        assert [each["tasks"]["choose"]["add_eos_token"] for each in results["runs"][:2]] == [False, True]
        assert [each["tasks"]["write"]["decoding"].get("steps") for each in results["runs"][2:]] == [None, 2]
        assert "without --add-eos-token, --guidance" in caplog.text and caplog.text.count("--steps") == 1


def test_repeats_differ_and_follow_the_seed(run, tmp_path, caplog):
    def answers(**options):
        results = run(model, "sample", predictions=tmp_path / "p.jsonl", **options)
        assert results["runs"][0]["ignored_generation_kwargs"] == ["num_beams"]
        return [line["resps"][0] for line in read_rows(tmp_path / "p.jsonl")]

    model = load("llada")
    first = answers(limit=2)
    assert all(one != other for one, other in first) and "num_beams" in caplog.text
    assert answers(limit=1, batch_size=1) == first[:1] != answers(limit=1, seed=1)
    assert all(one == other for one, other in answers(limit=2, temperature=0))


def test_a_preset_sets_each_task_and_flags_overrule_it(tmp_path):
    write_task(tmp_path / "tasks", "winogrande", "choose", ROWS * 2)
    folder = write_task(tmp_path / "tasks", "gsm8k_cot", "write", ROWS * 2)
    tasks = "--tasks", "winogrande,gsm8k_cot", "--include-path", folder, "--limit", 1, "--json"
    printed = cli("benchmark", base("dream"), *tasks, "--preset", "dream-base", "--max-new-tokens", 4, "--draws", 2)
    scored, written = (each["tasks"][each["name"]] for each in json.loads(printed.out)["runs"])
    assert [scored[name] for name in ("num_fewshot", "add_bos_token", "add_eos_token")] == [5, True, True]
    assert (scored["likelihood"]["draws"], written["num_fewshot"]) == (2, 8)
    decoding = written["decoding"]
    assert [decoding.get(name) for name in ("max_new_tokens", "confidence", "threshold")] == [4, "entropy", None]
    assert (decoding["steps"], decoding["block_length"]) == (4, 4)


@pytest.mark.parametrize(("preset", "block_length"), [("llada-base", 2048), ("llada-instruct", 8)])
def test_a_longer_canvas_keeps_a_presets_pass_for_each_token(preset, block_length):
    options = preset_options(preset, "gsm8k", 2048)
    assert (options["steps"], options["block_length"]) == (2048, block_length)
    assert preset_options("llada-base", "piqa", 2048) == PRESETS["llada-base"]["piqa"]


def test_the_presets_hold_only_options_and_the_docs_list_their_tasks():
    from lora_kit.commands import DecodeSettings, split_options
    from lora_kit_lm_eval.settings import PromptSettings, RequestSettings

    assert set(typing.get_args(typing.get_args(RunSettings.options()["preset"].annotation)[0])) == set(PRESETS)
    listed = set(re.findall(r"^\| `([\w-]+)`", (ROOT / "docs/benchmarks.md").read_text(), re.M))
    for tasks in PRESETS.values():
        assert listed >= set(tasks)
        for options in tasks.values():
            split_options(options, PromptSettings, RequestSettings, DecodeSettings)


@pytest.mark.slow
def test_lm_eval_has_the_presets_tasks_and_marks_those_that_run_code():
    from lora_kit_lm_eval.tasks import Catalogue

    catalogue = Catalogue([name for tasks in PRESETS.values() for name in tasks], [], {})
    marked = {name for name in catalogue.names if catalogue.runs_code(name)}
    assert marked == {"humaneval", "mbpp", "humaneval_instruct", "mbpp_instruct"}


def test_code_runs_only_with_the_flag(tmp_path):
    folder = write_task(tmp_path / "tasks", "code", "write", unsafe_code=True, tag=["coding"], process_results="HERE")
    (folder / "code.yaml").write_text((folder / "code.yaml").read_text().replace('"HERE"', "!function judge.judge"))
    (folder / "all.yaml").write_text("group: everything\ntask: [{task: coding}]")
    (folder / "judge.py").write_text(
        f"import os\nopen({str(tmp_path / 'imported')!r}, 'w').close()\n"
        "def judge(doc, results):\n    print('noise')\n"
        "    return {'exact_match': float(os.environ['HF_ALLOW_CODE_EVAL'])}"
    )
    command = "benchmark", base("dream"), "--include-path", folder, "--limit", 1, "--json", "--tasks"
    for name in ("code", "coding", "everything"):
        assert "--confirm-run-unsafe-code" in cli(*command, name, succeeds=False).err
    assert not (tmp_path / "imported").exists()
    assert json.loads(cli(*command, "code", "--confirm-run-unsafe-code").out)["scores"][0]["value"] == 1
    assert "HF_ALLOW_CODE_EVAL" not in os.environ


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tasks chose", "Did you mean choose?"),
        ("--tasks ,", "names no task"),
        ("--tasks choose --include-path nowhere", "not a folder"),
        ("--tasks choose --preset llada-base", "has no settings for choose"),
        ("--tasks choose --samples 2", "`repeats`"),
        ("--tasks choose --limit 0", "--limit cannot be 0"),
        ("--tasks choose --output mine.json", "something other than a benchmark's results"),
        ("--tasks choose --output mine.json/results.json", "mine.json"),
        ("--tasks choose --predictions mine.json/p.jsonl", "mine.json"),
        ("--tasks choose --output a --predictions ./a", "the same file"),
        ("--tasks lost --include-path own", "The task lost could not be loaded (FileNotFoundError"),
        ("--tasks broken --include-path bad", "broken.yaml cannot be read (mapping values"),
        ("--tasks choose --include-path orphan", "absent.yaml"),
        ("--tasks suite,choose", "Both suite and choose would run choose"),
        ("--tasks write --num-fewshot 6", "too few solved examples for 6"),
        ("--tasks typo --include-path own", "No file defines its chose:"),
        ("--tasks empty --include-path own", "a split has no rows"),
    ],
)
def test_mistakes_are_found_before_loading(
    arguments, message, folder, tmp_path, monkeypatch, never_loads, only_own_tasks
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.json").write_text('{\n  "mine": 1\n}')
    (write_task(tmp_path / "own", "lost", "write") / "lost-test.jsonl").unlink()
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/broken.yaml").write_text("task: broken\ndoc_to_text: Q: {{question}}")
    (tmp_path / "orphan").mkdir()
    (tmp_path / "orphan/choose.yaml").write_text("task: choose\ninclude: absent.yaml")
    (tmp_path / "own/typo.yaml").write_text("group: typo\ntask: [{group: inner, task: [chose]}]")
    (tmp_path / "own/unrelated.yaml").write_text("one: 1\n---\ntwo: 2")
    write_task(tmp_path / "own", "empty", "write", [], ROWS)
    assert message in cli("benchmark", *DREAM, "--include-path", folder, *arguments.split(), succeeds=False).err
    assert {path.name for path in tmp_path.iterdir()} - {"datasets"} == {"mine.json", "own", "bad", "orphan"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"steps": 4}, "--steps is for diffusion"),
        ("llama", {"guidance": 1}, "--guidance"),
        ("llama", {"add_eos_token": True}, "--no-add-eos-token"),
        ("llada", {"compare_base": True}, "needs an adapter"),
        ("llada", {"max_length": 5000}, "over the 4,096"),
        ("llada", {"max_length": 8}, "Lower --max-new-tokens"),
        ("diffusion-gemma", {}, "Choose tasks that generate"),
    ],
)
def test_what_a_model_cannot_do_is_refused_before_any_work(name, options, message, run, toys, tmp_path):
    model = load(lora_kit.init(name, tmp_path / "toy") if name == "diffusion-gemma" else toys(name))
    with mock.patch.object(model, "states", side_effect=AssertionError), pytest.raises(LoraKitError, match=message):
        run(model, "choose,write", **options)


@pytest.mark.parametrize(
    ("name", "tasks", "options", "idle"),
    [
        ("llada", "choose", {"steps": 2, "temperature": 1, "seed": 1, "guidance": 1}, ["--steps, --temperature"]),
        ("llada", "write", {"steps": 2, "add_eos_token": True}, ["--draws", "--add-eos-token"]),
        ("llama", "choose", {"fewshot_as_multiturn": False}, ["--draws", "--fewshot-as-multiturn"]),
        ("llada", "choose,write", {"steps": 2, "add_eos_token": True}, []),
    ],
)
def test_options_that_no_task_uses_are_named(name, tasks, options, idle, run, toys, caplog):
    run(load(toys(name)), tasks, limit=1, **options)
    assert [line.split(" will have")[0] for line in caplog.messages if "will have no effect" in line] == idle


@pytest.mark.parametrize("length", [0, "many"])
def test_a_tasks_bad_option_is_laid_to_the_task(length, tmp_path):
    folder = write_task(tmp_path / "tasks", "odd", "write", generation_kwargs={"until": [], "max_gen_toks": length})
    with pytest.raises(LoraKitError, match=r"odd cannot generate .*max_gen_toks"):
        lora_kit_lm_eval.benchmark(load("llada"), "odd", include_path=folder)


@pytest.mark.parametrize("stop", ["bc", ["bc"]])
def test_every_stop_string_counts(stop):
    lm = lora_kit_lm_eval.LoraKitLM(load("llada"), stop=["d"])
    assert list(lm._decoding_for({"until": "a", "stop": stop}).stop) == ["a", "bc", "d"]


def test_a_task_without_a_score_is_announced(tmp_path, caplog):
    metric = {"metric": "accuracy", "aggregation": "mean", "higher_is_better": True}
    folder = write_task(tmp_path / "tasks", "odd", "choose", metric_list=[metric])
    with mock.patch("lm_eval.api.task.get_metric"):  # which would look for it on the Hub
        assert not lora_kit_lm_eval.benchmark(load("llada"), "odd", include_path=folder, limit=1, draws=1)["scores"]
    assert "odd gave no score" in caplog.text


def test_a_tasks_runtime_error_is_explained_and_the_models_is_left_to_core(run):
    model, error = load("llada"), RuntimeError("Dataset scripts are no longer supported")
    with mock.patch("datasets.load_dataset", side_effect=error), pytest.raises(LoraKitError, match="choose could not"):
        run(model, "choose")
    with mock.patch.object(model, "states", side_effect=error), pytest.raises(RuntimeError) as raised:
        run(model, "choose")
    assert raised.value is error


def test_the_table_keeps_huge_values_short():
    from lora_kit_lm_eval.cli import _table

    row = {"task": "t", "shots": 0, "examples": 1, "metric": "perplexity", "filter": "none", "stderr": None}
    _, line = _table([row | {"model": "base", "value": 3e27}, row | {"model": "adapter", "value": 2.5}])
    assert line[5:] == ["3.0000e+27", None, "2.5000", None, "-3.0000e+27"]


def test_patterns_and_files_name_tasks(folder, run, only_own_tasks):
    results = run(load("llada"), ["c*", "choose", folder / "read.yaml"], limit=1)
    assert [task for each in results["runs"] for task in each["tasks"]] == ["choose", "continue", "read"]


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "tp"])
def test_two_processes_give_what_one_does(parallel, folder, tmp_path):
    tasks = "--tasks", "suite,read,sample", "--include-path", folder, "--draws", 4, "--num-fewshot", 1
    command = "benchmark", *DREAM, *tasks, "--device", "cpu", "--limit", 1 if parallel == "ddp" else 2, "--json"
    one = json.loads(cli(*command, "--predictions", tmp_path / "one").out)
    files = "--predictions", tmp_path / "two", "--output", tmp_path / "results.json"
    two = json.loads(torchrun(2, "-m", "lora_kit", *command, "--parallel", parallel, *files).stdout)
    assert two == json.loads((tmp_path / "results.json").read_text()) and two["processes"] == 2
    assert [s["value"] for s in two["scores"]] == pytest.approx([s["value"] for s in one["scores"]], abs=1e-4)
    for alone, shared in zip(read_rows(tmp_path / "one"), read_rows(tmp_path / "two"), strict=True):
        if alone["task"] == "sample":
            assert alone["resps"] == shared["resps"]
        else:
            assert max(compare(responses([alone]), responses([shared]))[0]) < 1e-4


def test_a_plain_chat_is_scored_as_it_was_trained(tmp_path):
    rows = [{"prompt": "Which?", "completion": "abc"}] * 2
    options = {"steps": 20, "batch_size": 2, "lr": 0.01, "template": "plain", "end_tail": 1}
    model = lora_kit.train(base("dream"), rows, tmp_path, **options).model
    lm, length = lora_kit_lm_eval.LoraKitLM(model), model.decoding().max_new_tokens
    prompt = lm.apply_chat_template([{"role": "user", "content": "Which?"}])
    asked = Instance("generate_until", {}, (prompt, {"until": [], "max_gen_toks": length}), 0)
    assert lm.generate_until([asked]) == model.generate(["Which?"]) == ["abc"]
    bare, spaced = lm.loglikelihood([Instance("loglikelihood", {}, (prompt, text), 0) for text in ("abc", " abc")])
    assert bare == spaced
