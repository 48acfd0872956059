"""Real processes against one. Starting them takes longer than the work, so one launch runs every job."""

import functools
import json
import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file

from images.seeing_toys import data_url, picture, write_smolvlm
from lora_kit_transformers.splitting import MODEL_TYPES
from parallel.jobs import perform
from parallel.launching import HERE, accelerate_launch, torchrun, unsupervised
from support import (
    COMMAND,
    FAMILIES,
    REFERENCE,
    ROOT,
    base,
    cli,
    close,
    load,
    read_rows,
    slow,
    toy_data,
    untimed,
    write_rows,
)

pytestmark = pytest.mark.xdist_group("parallel")
MODES = ("ddp", "fsdp", "tp")
BACKBONES = (*FAMILIES, "llama", "gpt2", "roberta", "t5", "bart")
EVERYWHERE = {"targets": "all,head"}
# A job for each mechanism. `make test-slow` runs the others, which are further families and variants.
QUICK = {"dream", "t5", "dpo", "retrieval", "experts", "tied", "idle", "whole head", "dropout", "diffusion", "spin"}
QUICK |= {"grpo", "dream logits", "llama logits", "eval", "generate"}


def cases(*names, suffix=""):
    return [name if name + suffix in QUICK else slow(name)[0] for name in names]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("parallel")
    pairs = [{"prompt": f"say {n}", "chosen": f"it is {n}", "rejected": "no" + " way" * n} for n in range(9)]
    queries = [
        {"query": f"topic {n}", "positive": f"on topic {n}" + " more" * n, "negative": f"not {n}"} for n in range(9)
    ]
    return {
        "root": root,
        "train": str(toy_data(root / "train.jsonl", 7)),
        **dict.fromkeys(("grpo", "distill"), str(toy_data(root / "prompts.jsonl", 3))),
        "dpo": str(write_rows(root / "pairs.jsonl", pairs)),
        "retrieval": str(write_rows(root / "queries.jsonl", queries)),
        "corpus": str(write_rows(root / "corpus.jsonl", [{"id": n, "text": f"text {n}"} for n in range(6)])),
        "tiny": str(
            write_rows(root / "tiny.jsonl", [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "dog"}])
        ),
    }


@pytest.fixture(scope="module")
def jobs(toys, unmasked, files):
    """By name: a job, and the modes to run it in."""

    def job(name, command="train", **options):
        return {"source": str(toys(name)), "data": files[command], "command": command, **options}

    def backbone(name):
        return job(
            name, plan=EVERYWHERE if name in ("llada", "t5", "bart") else {}, steps=10 if name in FAMILIES else 4
        )

    def command_line(*arguments):
        return {
            "do": "command_line",
            "arguments": [
                *arguments,
                str(base("dream")),
                "--dtype",
                "fp32",
                "--device",
                "cpu",
                "--data",
                files["train"],
            ],
        }

    def converted(name, backbone):
        """Its tables grow to an odd size, and the data has the new word."""
        return job(name, source=str(unmasked(name, False)), backbone=backbone, add_tokens="is", steps=2), MODES[1:]

    adapter, ddp_and_fsdp = str(REFERENCE / "dream/adapter"), MODES[:2]
    seeing = str(write_smolvlm(files["root"] / "smolvlm"))
    pictures = [{"image": data_url(picture(n)), "prompt": "what is it", "completion": "a cat" * n} for n in range(1, 6)]
    pictures = str(write_rows(files["root"] / "pictures.jsonl", pictures))
    rewarded = {"steps": 2, "group_size": 3, "max_new_tokens": 3, "eval_every": 2}
    tied = {"select": [{"targets": "query,output", "tie": "A"}, {"targets": "embedding,head", "rank": 4}]}
    return {
        **{name: (backbone(name), MODES) for name in BACKBONES},
        **{
            f"{name} logits": ({"do": "forward", "source": str(toys(name))}, MODES[1:])
            for name in (*FAMILIES, *MODEL_TYPES)
        },
        "sdar": (job("sdar_moe", plan={"targets": "all,experts"}, steps=2), MODES[1:]),
        "a2d-block": (job("a2d_qwen3", backbone="a2d-block", steps=2), MODES[1:]),
        "fast-dllm": (job("fast_dllm", steps=2), MODES[1:]),
        "llada22": (job("llada22", plan={"targets": "all,experts"}, steps=2), MODES[1:]),
        "llada-moe": (job("llada_moe", steps=2), MODES[1:]),
        # It has gradients near 0, whose rounding Adam multiplies by lr / eps.
        "nemotron": (job("nemotron", steps=2, adam_eps=1e-5), MODES[1:]),
        "diffusion-gemma": (job("diffusion-gemma", plan={"targets": "all,experts"}, steps=2), MODES[1:]),
        "images": (job("dream", source=seeing, data=pictures, backbone="block-diffusion", steps=2), MODES[1:]),
        "diffusion": converted("llama", "diffusion"),
        "block-diffusion": converted("qwen3", "block-diffusion"),
        "causal-diffusion": converted("llama", "causal-diffusion"),
        "dpo": (job("dream", "dpo", eval_data=files["dpo"], steps=4, eval_every=4, token_budget=200), MODES),
        "grpo": (job("dream", "grpo", **rewarded, eval_data=files["grpo"], updates=2, beta=0.1), MODES),
        "replay": (job("llada2", "grpo", **rewarded | {"steps": 1}, estimator="replay", batch_size=1), ["fsdp"]),
        "distill": (job("dream", "distill", steps=1, max_new_tokens=1, batch_size=1), ddp_and_fsdp),
        "drafting": ({"do": "drafting", "source": str(toys("llama")), "data": files["grpo"]}, MODES),
        "dpo experts": (
            job("llada2", "dpo", plan={"targets": "all,experts"}, checkpointing=True, batch_size=2, steps=4),
            ["fsdp"],
        ),
        "retrieval": (job("dream", "retrieval", token_budget=300, steps=4), MODES),
        "retrieval alone": (job("roberta", "retrieval", batch_size=1), ddp_and_fsdp),
        "experts": (job("llada2", plan={"targets": "experts"}, data=files["tiny"], batch_size=1), MODES),
        "idle": (job("dream", batch_size=1, eval_data=files["train"]), ddp_and_fsdp),
        "unmasked": (job("llada", data=files["tiny"], batch_size=2, end_tail=0, max_noise=0.3), ddp_and_fsdp),
        "tied": (job("dream", plan=tied, checkpointing=True, token_budget=60), MODES),
        "recomputed": (job("t5", checkpointing=True, steps=4), MODES[1:]),
        "dropout": (job("dream", plan={"targets": "query,up,head", "dropout": 0.2}), ["tp"]),
        # A split input gets other masks than a whole one, so here dropout's path is taken with nothing dropped.
        "rare dropout": (job("dream", plan={"dropout": 1e-12}), ["tp"]),
        "whole head": (job("dream", plan={"modules_to_save": "head"}), ddp_and_fsdp),
        "spin": (job("dream", adapter=adapter, steps=2, max_new_tokens=6) | {"command": "spin"}, ddp_and_fsdp),
        "eval": (command_line("eval", "--json", "--max-new-tokens", "4", "--predictions", "OUT"), MODES),
        "generate": (
            command_line(
                "generate", "--temperature", "1", "--max-new-tokens", "4", "--batch-size", "3", "--output", "OUT"
            ),
            ["ddp"],
        ),
    }


def in_mode(job, mode):
    return job | ({"arguments": [*job["arguments"], "--parallel", mode]} if "arguments" in job else {"parallel": mode})


def launch(count, jobs, folder):
    folder.mkdir()
    (folder / "jobs.json").write_text(json.dumps(jobs))
    torchrun(count, HERE / "jobs.py", folder / "jobs.json", folder)
    return torch.load(folder / "results.pt")


@pytest.fixture(scope="module")
def alone(jobs, files):
    return functools.cache(lambda name: perform(jobs[name][0], files["root"] / name))


@pytest.fixture(scope="module")
def two(jobs, files, toys):
    """Each job's results, by its name and mode. A launch runs all the quick jobs, or all the others."""
    every, others = {}, {}
    for name, (job, modes) in jobs.items():
        (every if name in QUICK else others).update({f"{name} {mode}": in_mode(job, mode) for mode in modes})
    tied, relay = jobs["tied"][0], {"output": str(files["root"] / "relay"), "resume": True}
    perform(tied | relay | {"stop_after": 2}, None)
    every |= {
        f"relay {mode}": tied | relay | {"parallel": mode, "stop_after": 4 + 2 * n} for n, mode in enumerate(MODES)
    }
    dream = jobs["dream"][0]
    every |= {
        "dora": dream | {"parallel": "fsdp", "plan": {"dora": True}},
        "norm": dream | {"parallel": "tp", "plan": {"modules_to_save": "input_layernorm"}},
        "no plan": {"do": "forward", "source": str(toys("olmo2")), "parallel": "tp"},
        "other data": dream | {"data": {"by rank": [files["train"], files["tiny"]]}},
        "other saving": dream | {"save_every": {"by rank": [1, 2]}},
        "other held-out": {
            "do": "evaluation",
            "source": dream["source"],
            "data": {"by rank": [files["train"], files["tiny"]]},
        },
        "encode": {"do": "encoding", "source": dream["source"], "data": files["corpus"]},
        "greedy": {"do": "greedy_objective", "source": dream["source"], "data": dream["data"]},
    }

    class Results(dict):
        def __missing__(self, name):
            self.update(
                launch(2, others, files["root"] / "others")
                if name in others
                else launch(2, every, files["root"] / "two")
            )
            return self.get(name)

    return Results()


def same_training(many, one):
    for result in many:
        assert "error" not in result, result["error"]
        assert max(float(gradient.abs().max()) for gradient in one["gradients"]) > 1e-3
        close(result["gradients"], one["gradients"], 1e-5)
        close(result["weights"], one["weights"], 1e-5)
        assert result["parameters"] == one["parameters"]
        for ours, theirs in zip(result["metrics"], one["metrics"], strict=True):
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", cases(*BACKBONES, "dpo", "retrieval", "experts", "tied"))
def test_two_processes_train_as_one(two, alone, name, mode):
    same_training(two[f"{name} {mode}"], alone(name))


@pytest.mark.parametrize(
    "name",
    cases(
        *("dpo experts", "retrieval alone", "idle", "unmasked", "recomputed", "dropout", "rare dropout", "whole head"),
        *("spin", "grpo", "replay", "distill", "a2d-block", "fast-dllm", "llada22", "images"),
        *("sdar", "llada-moe", "nemotron", "diffusion-gemma", "diffusion", "block-diffusion", "causal-diffusion"),
    ),
)
def test_awkward_runs(two, alone, jobs, name):
    for mode in jobs[name][1]:
        same_training(two[f"{name} {mode}"], alone(name))


@pytest.mark.parametrize("name", cases("drafting"))
def test_a_drafter_trains_and_drafts_as_in_one_process(two, alone, name):
    for result in (result for mode in MODES for result in two[f"{name} {mode}"]):
        close(result["weights"], alone(name)["weights"], 1e-5)
        assert result["answers"] == [alone(name)["answers"][0]] * 2


@pytest.mark.parametrize(("name", "share"), [("dream", 0.5), ("dpo", 0.5), ("retrieval", 1), ("whole head", 1)])
def test_fsdp_splits_the_head_while_only_the_loss_needs_it(two, name, share):
    for during, after, whole in (result["head"] for result in two[f"{name} fsdp"]):
        assert (during, after) == (share * whole, whole)


def test_an_expert_had_no_token_in_one_process(two):
    first, second = (result["experts"][0] for result in two["experts fsdp"])
    assert first - second


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("name", cases(*FAMILIES, *MODEL_TYPES, suffix=" logits"))
def test_split_models_compute_the_same_from_less(two, alone, name, mode):
    one = alone(f"{name} logits")
    for result in two[f"{name} logits {mode}"]:
        close(result["logits"], one["logits"])
        assert result["answers"] == one["answers"]
        assert one["held"] - result["held"] > 0.45 * one["in blocks"]


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_process_holds_half_the_embedding(two, alone, mode):
    assert [result["table"] for result in two[f"dream logits {mode}"]] == [alone("dream logits")["table"] // 2] * 2


@pytest.mark.parametrize("job", ["eval ddp", "eval fsdp", "eval tp", "generate ddp"])
def test_answers_are_the_same_and_printed_once(two, alone, job):
    (leader, other), one = two[job], alone(job.split()[0])
    assert leader["file"] == one["file"]
    found, wanted = (json.loads(each["printed"] or "{}") for each in (leader, one))
    assert found.pop("decoding", None) == wanted.pop("decoding", None)
    assert untimed(found) == pytest.approx(untimed(wanted), abs=1e-5)
    assert other["printed"] == ""


def test_encoding_is_split(two):
    assert two["encode"] == [{"missing": [], "written": [0, 2]}, {"missing": [], "written": [1]}]


def test_a_run_passes_from_mode_to_mode(two, alone, jobs, files):
    assert [len(two[f"relay {mode}"][0]["metrics"]) for mode in MODES] == [4, 6, 8]
    last = perform(jobs["tied"][0] | {"output": files["root"] / "relay", "resume": True}, None)
    close(last["weights"], alone("tied")["weights"], 1e-5)
    assert last["parameters"] < len(last["weights"])


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ("dora", "DoRA"),
        ("norm", "input_layernorm.weight cannot be replaced"),
        ("no plan", "no plan"),
        ("greedy", "step.passes"),
        ("other data", "differ in: data"),
        ("other saving", "differ in: save_every"),
        ("other held-out", "differ in: data"),
    ],
)
def test_refusals_reach_every_process(two, job, cause):
    assert all(cause in result["error"] for result in two[job])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus(jobs, files):
    on_gpu = {name: jobs[name][0] | {"device": "cuda"} for name in ("dream", "experts", "t5", "retrieval")}
    every = {f"{name} {mode}": in_mode(job, mode) for name, job in on_gpu.items() for mode in MODES}
    results = launch(2, every, files["root"] / "gpus")
    for name, job in on_gpu.items():
        one = perform(job, files["root"] / f"{name} on one gpu")
        for mode in MODES:
            same_training(results[f"{name} {mode}"], one)


@pytest.mark.slow
def test_two_by_two(jobs, alone, files):
    names = "llada2", "t5", "dpo"
    results = launch(
        4, {name: jobs[name][0] | {"parallel": "tp", "tp_size": 2} for name in names}, files["root"] / "four"
    )
    for name in names:
        same_training(results[name], alone(name))


@pytest.mark.parametrize(
    ("count", "options", "cause"),
    [
        (None, {"parallel": "fsdp"}, "torchrun"),
        (4, {"parallel": "tp"}, "does not divide the 2 key-value heads"),
        (3, {"parallel": "tp", "tp_size": 2}, "does not divide the 3 processes"),
        (2, {"tp_size": 2}, "is for --parallel tp"),
        (2, {"parallel": "fsdp", "quantize": "nf4"}, "4-bit"),
        (2, {"device_map": "auto"}, "one device"),
    ],
)
def test_refused_before_loading(monkeypatch, toys, count, options, cause):
    from lora_kit import LoraKitError
    from lora_kit.sources.folder import FolderSource

    source = toys("qwen2")
    monkeypatch.setattr(FolderSource, "read", None)
    if count:
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", str(count))
    with pytest.raises(LoraKitError, match=cause):
        load(source, backbone="dream", **options)


@pytest.mark.slow
def test_a_death_ends_the_other_and_the_run_resumes(files, tmp_path):
    def train(output):
        return ["train", base("dream"), "--data", files["train"], "--output", output, *options]

    options = [
        "--steps",
        30,
        "--batch-size",
        3,
        "--save-every",
        2,
        "--lr",
        1e-3,
        "--resume",
        "--dtype",
        "fp32",
        "--device",
        "cpu",
    ]
    metrics = tmp_path / "killed/metrics.jsonl"
    arguments = [*train(metrics.parent), "--parallel", "fsdp"]
    # The leader stops itself at a set step, so that the kill comes in mid-run however busy the machine is.
    pausing = [sys.executable, ROOT / "tests/training/signalled.py", int(signal.SIGSTOP), "metrics.jsonl", 6]
    leader, worker = unsupervised([*pausing, *arguments], [*COMMAND, *arguments])
    assert os.WIFSTOPPED(os.waitpid(leader.pid, os.WUNTRACED)[1]), leader.stderr.read()
    worker.kill()
    worker.communicate()
    leader.send_signal(signal.SIGCONT)
    message = leader.communicate(timeout=900)[1]
    assert leader.returncode == 1 and "--resume" in message and "Traceback" not in message
    assert len(read_rows(metrics)) < 30
    resumed = accelerate_launch(2, "-m", "lora_kit", *train(metrics.parent), "--parallel", "fsdp")
    assert "in 2 processes" in resumed.stderr and resumed.stdout.count("examples") == 1
    cli(*train(tmp_path / "whole"))
    close(*(load_file(tmp_path / run / "adapter_model.safetensors") for run in ("killed", "whole")), 1e-5)


@pytest.mark.slow
def test_an_error_in_one_process_is_told_by_the_other(files, tmp_path):
    command = [*COMMAND, "train", base("dream"), "--output", tmp_path / "run", "--device", "cpu", "--data"]
    started = unsupervised([*command, files["train"]], [*command, tmp_path / "absent.jsonl"])
    messages = [process.communicate(timeout=900)[1] for process in started]
    assert all("absent.jsonl" in message and "Traceback" not in message for message in messages)
    assert [process.returncode for process in started] == [1, 1]
