"""Toy models, data and comparisons that the tests share."""

import contextlib
import functools
import io
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_kit
from lora_kit.builtin.reports import monitor
from lora_kit.network.tokens import Tokens
from lora_kit.objectives import Example, Step
from lora_kit.parts import parts_of
from lora_kit.plugin import hookimpl

REFERENCE = Path(__file__).parent / "reference"
ROOT = Path(__file__).parents[1]
FAMILIES = ("dream", "llada", "llada2")
MORE_FAMILIES = ("sdar", "sdar_moe", "llada_moe")  # which have reference values too, and run on the same layers
OWN_TEST_FAMILIES = ("a2d_qwen3", "fast_dllm", "llada22")  # whose values are for their own tests
COMMAND = [sys.executable, "-m", "lora_kit"]
IDS = [[5, 17, 200, 31, 8, 99, 4], list(range(40, 110))]


def shared(path):
    """Third-party files that lie beside the checkout, if they do."""
    found = ROOT.parent / "shared" / path
    if not found.exists():
        pytest.skip(f"needs ../shared/{path}")
    return found


def slow(*values):
    """Further cases of a test, which only `make test-slow` runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def few_curves():
    """Drawing takes longer than a toy run, so runs with the same metrics share a picture."""
    draw, pictures = monitor._picture, {}

    def draw_once(lines):
        metrics = frozenset((name, value is None) for line in lines for name, value in line.items())
        if metrics not in pictures:
            pictures[metrics] = draw(lines)
        return pictures[metrics]

    return mock.patch.object(monitor, "_picture", draw_once)


def plugin_of(*backbones, like=None, **hooks):
    """A plugin with these backbones and hooks, and any other hooks of the plugin module `like`."""
    inherited = {name: hook for name, hook in vars(like).items() if hasattr(hook, "lora_kit_impl")} if like else {}
    hooks = ({"backbones": lambda: list(backbones)} if backbones else {}) | hooks
    return SimpleNamespace(**inherited | {name: hookimpl(hook) for name, hook in hooks.items()})


def install(folder, name, module, requires=""):
    """Make `module` an installed plugin for the processes that run in the environment returned."""
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{requires}")
    (info / "entry_points.txt").write_text(f"[lora_kit]\n{name} = {module}\n")
    paths = folder, ROOT / "examples/uniform-diffusion", *filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def base(family):
    return REFERENCE / family / "model"


def load(family="dream", **options):
    source = base(family) if family in (*FAMILIES, *MORE_FAMILIES, *OWN_TEST_FAMILIES) else family
    return lora_kit.load(source, **{"dtype": "fp32", "device": "cpu", **options})


def reread_tokenizer(model):
    """After a test has changed its template or its tokens."""
    parts, facts = parts_of(model), (model.backbone, model.source, model.settings, model.max_length)
    parts.tokens = Tokens(model.tokenizer, *facts, parts.network.targets.warn_once, None)
    parts.tokens.fit_head(parts.network.targets.vocabulary_size)


def load_adapted(family, **options):
    return load(family, adapter=REFERENCE / family / "adapter", **options)


@functools.cache
def expected(family):
    return load_file(REFERENCE / family / "expected.safetensors")


def untimed(result):
    return {name: value for name, value in result.items() if name not in ("seconds", "tokens_per_second")}


def close(actual, wanted, tolerance=1e-4):
    torch.testing.assert_close(actual, wanted, atol=tolerance, rtol=0, check_device=False)


def logits(model):
    with torch.no_grad():
        return torch.cat(model.logits(IDS, IDS if model.pattern == "encoder-decoder" else None))


def randomize(model, name=None, seed=0):
    """Give an adapter an effect, as training would."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for tensor in model.adapter_tensors(name).values():
            tensor.add_((0.03 * torch.randn(tensor.shape, generator=generator)).to(tensor.device))
    return model


def perturb(tensors, scale=0.1):
    """Moves each tensor once, even a tied one, so that no norm is all ones and no bias all zeros."""
    with torch.no_grad():
        for tensor in {id(each): each for each in tensors}.values():
            tensor.add_(scale * torch.randn_like(tensor))


def example(prompt, answer, seed=0):
    ids = np.random.default_rng(seed).integers(5, 300, prompt + answer)
    return Example(ids, np.arange(prompt + answer) >= prompt)


def training_step(model, examples, token_budget=4096, seed=0, first_place=0):
    same = {"training": True, "backward": torch.Tensor.backward}
    return Step(model=model, examples=examples, token_budget=token_budget, seed=seed, first_place=first_place, **same)


def gradients(model):
    found = {key: parameter.grad.clone() for key, parameter in model.adapter_parameters().items()}
    model.module.zero_grad()
    return found


def reference_batch(family):
    """Its examples, and the mask of each."""
    values = expected(family)
    ids = [values[f"sft.ids.{n}"].numpy() for n in range(2)]
    examples = [Example(ids[n], np.arange(len(ids[n])) >= int(values[f"sft.answer_start.{n}"])) for n in range(2)]
    return examples, [values[f"sft.masked.{n}"].numpy() for n in range(2)]


def assert_reference_loss(model, family, loss, key="sft"):
    values, prefix = expected(family), f"{key}.grad.base_model.model."
    close(loss.total / loss.count, values[f"{key}.loss"])
    close(
        gradients(model), {name.removeprefix(prefix): each for name, each in values.items() if name.startswith(prefix)}
    )


def assert_reference_states(model, family, kinds=("hidden", "logits"), prefix=""):
    """Alone and packed together."""
    ids = [expected(family)[f"ids.{n}"].tolist() for n in range(3)]
    for kind in kinds:
        run = getattr(model, kind)
        for n, packed in enumerate(run(ids)):
            close(packed, expected(family)[f"{prefix}{kind}.{n}"])
            close(run([ids[n]])[0], expected(family)[f"{prefix}{kind}.{n}"])


def reference_generation(model, family, key, **options):
    """It runs beside another request, and after one that has the same first tokens."""
    prompt, output = (expected(family)[f"{key}.{part}"].tolist() for part in ("prompt", "output"))
    engine = lora_kit.Engine(model)
    engine.add([*prompt, 7, 8, 9], max_new_tokens=3)
    list(engine.run())
    engine.add([7, 8, 9], max_new_tokens=5)
    made = engine.add(prompt, max_new_tokens=len(output), **options)
    for _ in engine.run():
        assert made.ids == output[: len(made.ids)]
    assert (made.error, made.ids) == (None, output)
    return made


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def toy_data(path, count=24):
    return write_rows(
        path, [{"prompt": f"say {n}" + " now" * (n % 5), "completion": f"it is {n}"} for n in range(count)]
    )


def copy(source, target):
    return Path(shutil.copytree(source, target))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@contextlib.contextmanager
def editing(path):
    """The tensors of a safetensors file, written back afterwards."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path, metadata={"format": "pt"})


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def cli(*arguments, succeeds=True):
    """Run the command line in this process."""
    from lora_kit.cli.app import main

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    assert (not stopped.value.code) == succeeds, err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())
