"""Work that runs the same in one process or in many. As a script: python jobs.py JOBS.json FOLDER"""

import functools
import gc
import json
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

import lora_kit
from lora_kit.common.ranks import is_main_process, rank
from lora_kit.layers import Experts
from lora_kit.objectives import Step, Supervised
from lora_kit.parts import parts_of
from lora_kit.training.optimizer import Optimizer
from lora_kit_retrieval import contrastive, encode, index
from lora_kit_rl import distill, grpo
from lora_kit_speculative import train_drafter
from support import cli, few_curves, load, logits, randomize

MODEL_OPTIONS = ("parallel", "tp_size", "adapter", "device", "backbone", "add_tokens")
TRAINERS = {"train": lora_kit.train, "dpo": lora_kit.dpo, "spin": lora_kit.spin, "retrieval": contrastive.train}
TRAINERS |= {
    "grpo": functools.partial(grpo, reward=lambda completion_ids: [sum(ids) % 3 for ids in completion_ids]),
    "distill": distill,
}


def training(folder, source, data, command="train", plan=None, stop_after=None, **options):
    """The first step's gradients before clipping, the saved weights, and the metrics."""
    model = load(source, **{name: options.pop(name) for name in MODEL_OPTIONS if name in options})
    if not model.active_adapter:
        model.add_adapter(**plan or {})
        randomize(model)  # or the first gradient of A would be zero
    first, step, used, head_rows = [], Optimizer.step, [], []

    def spy(self, gradients, *arguments):
        first.append(None if first else [gradient.to("cpu", copy=True) for gradient in gradients])
        head_rows.append(len(model._adapters.base_tensor(f"{parts_of(model).network.targets.head}.weight")))
        return step(self, gradients, *arguments)

    for experts in (module for module in model.module.modules() if isinstance(module, Experts)):
        experts.register_forward_pre_hook(lambda _, inputs: used.append(set(inputs[1].flatten().tolist())))
    options = {
        "steps": 10,
        "lr": 1e-3,
        "batch_size": 3,
        "callbacks": [lambda _, line: line["step"] == stop_after],
    } | options
    with (
        mock.patch.object(Optimizer, "step", spy),
        mock.patch("lora_kit.builtin.reports.monitor._picture", return_value=b""),
    ):  # which is slow
        run = TRAINERS[command](model, data, options.pop("output", folder), **options)
    reloaded = load(run.output)
    return {
        "gradients": first[0],
        "weights": {key: tensor.detach() for key, tensor in reloaded._adapters.tensors("default").items()},
        "parameters": len(reloaded.adapter_parameters()),
        "metrics": [{k: v for k, v in line.items() if not k.endswith("seconds")} for line in run.metrics],
        "experts": used[:1],
        "head": (
            *head_rows[-1:],
            len(model._adapters.base_tensor(f"{parts_of(model).network.targets.head}.weight")),
            model.vocabulary_size,
        ),
    }


def forward(folder, source, **options):
    model = load(source, **options)
    held = (getattr(parameter, "to_local", lambda p=parameter: p)() for parameter in model.module.parameters())
    answers = model.generate(["say 1", "say 2 now"], max_new_tokens=6)
    blocks = [model.module.get_submodule(name) for name in parts_of(model).network.targets.blocks]
    in_blocks = sum(parameter.numel() for block in blocks for parameter in block.parameters())
    return {
        "logits": logits(model),
        "in blocks": in_blocks,
        "held": sum(tensor.numel() for tensor in held),
        "table": len(model.module.get_input_embeddings().weight),
        "answers": answers,
    }


def drafting(folder, source, data, **options):
    """A drafter on top of an adapter. With one answer a step, a second process has none."""
    model = load(source, **options)
    model.add_adapter(rank=2)
    small = {"steps": 2, "batch_size": 1, "rank": 2, "max_new_tokens": 6, "adam_eps": 1e-4}
    with mock.patch("lora_kit.builtin.reports.monitor._picture", return_value=b""):
        run = train_drafter(randomize(model), data, folder, **small)
    return {
        "weights": load_file(run.output / "adapter_model.safetensors"),
        "answers": [model.generate(["say 1", "say 2"], max_new_tokens=9, drafter=each) for each in (None, run.output)],
    }


def command_line(folder, arguments):
    """What it printed, and the file that it wrote in place of OUT."""
    printed = cli(*[folder if argument == "OUT" else argument for argument in arguments]).out
    return {"printed": printed, "file": folder.read_text() if is_main_process() and folder.is_file() else None}


def evaluation(folder, source, data):
    return lora_kit.evaluate(source, data, loss_only=True, device="cpu")


def encoding(folder, source, data):
    with mock.patch.object(index.Index, "write", autospec=True, side_effect=index.Index.write) as write:
        made = encode(source, data, folder, shard_size=2, device="cpu")
    return {"missing": made.missing(), "written": [call.args[1] for call in write.call_args_list]}


def greedy_objective(folder, source, data):
    class Greedy(Supervised):
        def run(self, model, step):
            with mock.patch.object(Step, "passes", lambda _, lengths: [list(range(len(lengths)))]):
                return super().run(model, step)

    lora_kit.train(source, data, folder, objective=Greedy(), steps=1, device="cpu")


def perform(job, folder):
    job = {key: v["by rank"][rank()] if isinstance(v, dict) and "by rank" in v else v for key, v in job.items()}
    try:
        return globals()[job.pop("do", "training")](folder, **job)
    except lora_kit.LoraKitError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    from lora_kit.processes import gather

    jobs, root = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    gc.freeze()
    with few_curves():
        results = {name: gather(perform(job, root / name)) for name, job in jobs.items()}
    if is_main_process():
        torch.save(results, root / "results.pt")
