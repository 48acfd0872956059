"""Which kernels a GPU gets, and `doctor`'s report of them."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lora_kit.builtin.kernels import choosing, fused, grouped
from lora_kit.common.devices import least_capable
from lora_kit.layers import elementwise
from lora_kit.layers.experts import GroupedLinear
from lora_kit.layers.weights import fill
from lora_kit.parts import parts_of
from support import cli, close, load, logits, slow

TRITON = Path(sys.prefix) / "triton"  # where `make test` puts it
TORCH_PRODUCT = grouped.TORCH.product


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(choosing, "is_gpu", lambda _: True)
    monkeypatch.setattr(fused, "_TRIAL_ROWS", 5)
    monkeypatch.setattr(fused, "compiled", fused.compiled.__wrapped__)
    monkeypatch.setattr(torch, "compile", lambda step, **_: step)
    other = grouped.GroupedKernel(lambda *given: grouped.TORCH.product(*given))
    monkeypatch.setattr(grouped, "triton_kernel", lambda *_: other)
    monkeypatch.setattr(grouped, "_SPEED_TRIAL", (2, 8, 8, 8))
    monkeypatch.setattr(grouped, "best_seconds", lambda work, _: 1 + (work.func is not other.product))


def chosen(model):
    stack = next(each for each in model.module.modules() if isinstance(each, GroupedLinear))
    return parts_of(model).network.kernels.steps is not elementwise.EAGER, stack.kernel is not grouped.TORCH


def test_kernels_that_pass_are_taken_and_announced(as_on_a_gpu, caplog):
    caplog.set_level("INFO", "lora_kit")
    model, plain = load("llada2"), load("llada2", kernels="plain")
    assert (chosen(model), chosen(plain)) == ((True, True), (False, False))
    assert caplog.text.count("fused kernels, Triton for the experts") == 1
    close(logits(model), logits(plain))
    assert [bool(parts_of(each).network.kernels.replays.capture) for each in (model, plain)] == [True, False]


def test_a_triton_product_that_is_right_but_slow_is_left(as_on_a_gpu, monkeypatch, caplog):
    caplog.set_level("INFO", "lora_kit")
    monkeypatch.setattr(grouped, "best_seconds", lambda work, _: 1 + (work.func is not TORCH_PRODUCT))
    model = load("llada2")
    assert chosen(model) == (True, False) and "slower than PyTorch's" in caplog.text
    assert not parts_of(model).network.kernels.replays.capture  # PyTorch's waits for the device


def test_each_device_has_its_own_limit_of_compiled_variants(monkeypatch):
    built, compile_with = [], torch.compile
    counting = {"backend": lambda graph, _: built.append(1) or graph.forward}
    monkeypatch.setattr(torch, "compile", lambda step, **options: compile_with(step, **options | counting))
    swiglu = fused.compiled.__wrapped__().swiglu
    for device, dtype in itertools.product(("cpu", "meta"), (torch.float32, torch.bfloat16)):
        with torch._dynamo.config.patch(recompile_limit=2):
            swiglu(*torch.ones(2, 3, 4, device=device, dtype=dtype))
    assert len(built) == 4


@pytest.mark.parametrize("step", elementwise.Steps._fields)
def test_any_one_wrong_step_fails_the_trial(step, as_on_a_gpu, monkeypatch, caplog):
    def wrong(*given):
        result = getattr(elementwise.EAGER, step)(*given)
        return (*result[:-1], result[-1] * 0.8) if isinstance(result, tuple) else result * 0.8

    assert fused.try_steps(fused.compiled(), "cpu", torch.bfloat16) is None
    assert "was off" in fused.try_steps(elementwise.EAGER._replace(**{step: wrong}), "cpu", torch.bfloat16)


def test_fused_steps_are_first_called_at_a_size_worth_tuning_for():
    shapes = []
    steps = elementwise.EAGER._replace(swiglu=lambda gate, up: shapes.append(gate.shape))
    assert "failed" in fused.try_steps(steps, "cpu", torch.bfloat16)
    assert shapes[0][0] >= 512 and shapes[0][1] >= 2048  # rows for every multiprocessor, and Inductor's widest tile


def test_a_model_on_several_devices_gets_the_kernels_of_the_least_capable(monkeypatch):
    new, old, cpu = map(torch.device, ("cuda:0", "cuda:1", "cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", {new: (9, 0), old: (8, 0)}.get)
    assert (least_capable([new, old]), least_capable([new, cpu, old]), least_capable([new])) == (old, cpu, new)
    monkeypatch.setattr("lora_kit.layers.loading.fill", lambda model, source, _: fill(model, source, lambda _: cpu))
    monkeypatch.setattr("lora_kit.model.loading.choose_device_map", lambda _: (new, cpu))
    monkeypatch.setattr("lora_kit.model.loading.check_usable", lambda _: None)
    monkeypatch.setattr("lora_kit.layers.loading.free_memory", lambda _: 1)
    model = load("llada2", device_map="cuda:0,cpu", dtype="bf16")
    assert (parts_of(model).network.loaded.attention, *chosen(model)) == ("sdpa", False, False)


def test_kernels_that_fail_are_left_with_a_warning(as_on_a_gpu, monkeypatch, caplog):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: no_compiler)
    monkeypatch.setattr(grouped, "triton_kernel", lambda *_: grouped.GroupedKernel(no_compiler))
    assert chosen(load("llada2")) == (False, False) and caplog.text.count("find C compiler") == 2


@pytest.mark.skipif(not (TRITON / "triton").exists(), reason="needs Triton, which `make test` installs on Linux")
@pytest.mark.parametrize("mode", ["interpret", *slow("compile")])
def test_the_triton_kernels(mode, tmp_path):
    paths = os.pathsep.join(filter(None, [str(TRITON), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": paths, "TRITON_INTERPRET": str(int(mode == "interpret")), "TRITON_HOME": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("triton_interpreted.py"), mode]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_doctor_reports_what_is_chosen_and_fails_if_that_is_wrong(monkeypatch):
    for dtype in ("fp32", "bf16"):
        report = json.loads(cli("doctor", "--device", "cpu", "--dtype", dtype, "--json").out)
        taken = {each["kernel"]: each["status"] for each in report["kernels"] if each["chosen"]}
        assert taken == dict.fromkeys(("attention: sdpa", "experts: PyTorch", "nf4"), "passed")
    assert report["versions"]["torch"] == torch.__version__ and "plugin-dream" in report["plugins"]
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *given, **_: attend(*given))
    printed = cli("doctor", "--device", "cpu", succeeds=False)
    assert "its output was off" in printed.out and "attention: sdpa failed" in printed.err


def test_doctor_still_reports_on_a_device_that_cannot_be_used(monkeypatch):
    def unusable(*_):
        raise RuntimeError("CUDA error: no kernel image is available")

    for name in ("tasks.doctor.free_memory", "builtin.kernels.report.random_inputs"):
        monkeypatch.setattr(f"lora_kit.{name}", unusable)
    printed = cli("doctor", "--device", "cpu", succeeds=False)
    assert torch.__version__ in printed.out and printed.out.count("no kernel image") == 2
    assert "the plain path failed" in printed.err


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["auto", "fp16"])
def test_no_kernel_fails_on_this_gpu(dtype):
    report = json.loads(cli("doctor", "--dtype", dtype, "--json").out)
    assert not [each for each in report["kernels"] if each["status"] == "failed"]
