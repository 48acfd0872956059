"""The fused and chunked computations, against plain ones."""

import dataclasses
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from lora_kit import LoraKitError
from lora_kit.adapters.modules import LoraLinear
from lora_kit.builtin.kernels import fused as fused_steps
from lora_kit.builtin.kernels import grouped
from lora_kit.common import devices
from lora_kit.layers import (
    Experts,
    Kernels,
    KeyValueCache,
    NF4Linear,
    NF4Weight,
    buckets,
    elementwise,
    products,
)
from lora_kit.layers.dropout import dropout_mask, dropout_seed
from lora_kit.layers.lean import Lean, Share
from lora_kit.network.network import Network
from lora_kit.objectives import likelihood_draw, token_losses
from lora_kit.parts import parts_of
from support import FAMILIES, IDS, close, example, gradients, load, load_adapted, logits, randomize


def loss_and_gradients(model):
    items = [likelihood_draw(model, example(9, 40, seed), np.random.default_rng(seed)) for seed in range(3)]
    losses, weights = token_losses(model, items)
    (losses @ weights / 120).backward()
    return losses.detach(), gradients(model)


def distance(ours, wanted):
    flat = [torch.cat([tensor.flatten().cpu() for tensor in grads.values()]) for grads in (ours, wanted)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


@pytest.mark.parametrize("family", FAMILIES)
def test_hooked_modules_are_called_and_give_the_same(family):
    model, calls = load_adapted(family), []
    wanted = loss_and_gradients(model)
    for name in model._adapters.layouts["default"].modules:
        model.module.get_submodule(name).base_layer.register_forward_hook(lambda *_, name=name: calls.append(name))
    close(loss_and_gradients(model), wanted)
    assert set(calls) == model._adapters.layouts["default"].modules.keys()


@pytest.mark.parametrize("targets", ["all", "all,head"])
def test_the_head_runs_in_chunks_at_scored_rows_only(targets, monkeypatch):
    model, seen = load(), []
    model.add_adapter(targets=targets)
    randomize(model)
    monkeypatch.setattr(Network, "head_rows", 4)
    rows, wanted = np.arange(3, 60, 5), torch.arange(12)
    plain = F.cross_entropy(model.logits(IDS)[1][rows], wanted, reduction="none")
    (plain @ wanted.float()).backward()
    plain_gradients = gradients(model)
    model.module.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    chunked = model.cross_entropy(model.states([model.segment(IDS[1], rows)]), wanted)
    assert seen == [4, 4, 4]
    (chunked @ wanted.float()).backward()
    close(chunked, plain)
    assert distance(gradients(model), plain_gradients) < 1e-5


@pytest.mark.parametrize(("width", "inner"), [(16, 8), (10, 5)])
def test_grouped_experts_equal_a_loop(width, inner):
    torch.manual_seed(0)
    experts = Experts(6, 2, width, inner)
    gate, up, down = (layer.weight.normal_(std=0.3) for layer in experts.children())
    x, weights = torch.randn(9, width, requires_grad=True), torch.rand(9, 2, requires_grad=True)
    chosen = torch.stack([torch.tensor([0, 2, 3, 5])[torch.randperm(4)[:2]] for _ in range(9)])  # two get no token
    wanted = torch.stack(
        [
            sum(
                w * down[e] @ (F.silu(gate[e] @ x[t]) * (up[e] @ x[t]))
                for e, w in zip(chosen[t], weights[t], strict=True)
            )
            for t in range(9)
        ]
    )
    ours, grad = experts(x, chosen, weights), torch.randn(9, width)
    close(ours, wanted)
    close(torch.autograd.grad(ours, [x, weights], grad), torch.autograd.grad(wanted, [x, weights], grad))


@pytest.mark.parametrize("family", FAMILIES)
def test_checkpointing_stores_less(family):
    def stored(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            model.hidden(IDS)
        return sum(sizes)

    model = load_adapted(family)
    before = stored(model)
    model.enable_checkpointing()
    assert stored(model) < before / 3


@pytest.mark.parametrize("family", ["dream", "llada"])  # rounding can send a LLaDA2 token to other experts
def test_bfloat16_base_has_float32_gradients(family, native_bfloat16, monkeypatch):
    monkeypatch.setattr(products, "_TILE", 1000)
    _, grads = loss_and_gradients(load_adapted(family, dtype="bf16"))
    assert {grad.dtype for grad in grads.values()} == {torch.float32}
    assert distance(grads, loss_and_gradients(load_adapted(family))[1]) < 0.1
    assert devices.choose_dtype("auto", torch.device("cpu")) == (torch.bfloat16 if native_bfloat16 else torch.float32)


@pytest.mark.parametrize("family", FAMILIES)
def test_nf4_equals_its_dequantised_weights_before_and_after_evaluating(family, monkeypatch):
    monkeypatch.setattr(products, "_TILE", 2500)
    quantized, dense = load(family, quantize="nf4"), load(family)
    held = {name: module for name, module in quantized.module.named_modules() if isinstance(module, NF4Weight)}
    assert {name.rpartition(".")[0] for name in held} == {
        s.path for s in parts_of(dense).network.targets.modules.values() if s.layer is not None
    }
    for name, weight in held.items():
        original = dense.module.get_submodule(name.rpartition(".")[0]).weight
        assert 0.01 < (weight.dequantize(torch.float32) - original).norm() / original.norm() < 0.12
        original.copy_(weight.dequantize(torch.float32))
    assert not isinstance(quantized.module.get_output_embeddings(), NF4Linear)
    for model in (quantized, dense):
        model.add_adapter(targets="all,experts" if family == "llada2" else "all", rank=3)
        randomize(model)
    before = loss_and_gradients(quantized)
    close(before, loss_and_gradients(dense))
    quantized.generate(["hello"], max_new_tokens=4)
    close(loss_and_gradients(quantized), before, 0)


def test_nf4_converts_only_the_experts_that_were_chosen(monkeypatch):
    experts, rows, dequantize = (
        load("llada2", quantize="nf4").module.model.layers[1].mlp.experts,
        [],
        NF4Weight.dequantize,
    )
    monkeypatch.setattr(NF4Weight, "dequantize", lambda *given: rows.append(given[2]) or dequantize(*given))
    experts(torch.ones(2, 64), torch.tensor([[1, 2, 5], [5, 2, 1]]), torch.ones(2, 3))
    assert rows == [slice(1, 3), slice(5, 6)] * 3


def test_an_empty_groups_matrix_has_no_gradient_whatever_the_kernel_leaves(monkeypatch):
    grouped_mm = F.grouped_mm

    def as_on_a_b200(x, matrices, offs):
        matrices = matrices.clone().requires_grad_()
        matrices.register_hook(lambda grad: grad.index_fill(0, torch.tensor([0, 2]), torch.nan))
        return grouped_mm(x, matrices, offs=offs)

    monkeypatch.setattr(F, "grouped_mm", as_on_a_b200)
    assert grouped.try_kernel(grouped.TORCH, "cpu", torch.float32, quantized=True) is None


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_is_that_of_plain_layers_and_stores_no_more(checkpointing, monkeypatch):
    model, masks = load(), []
    model.add_adapter(dropout=0.25, rank=3)
    if checkpointing:
        model.enable_checkpointing()

    def run(dropout):
        sizes = []
        torch.manual_seed(0)
        counting = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t)
        with model.using_adapter("default", dropout=dropout), counting:
            return loss_and_gradients(model), sum(sizes)

    randomize(model)
    (fused, stored), (without, least) = run(True), run(False)
    assert stored == least and distance(fused[1], without[1]) > 0.05

    def plain(layer, x):
        masks.append(dropout_mask(x, 0.25, dropout_seed()))
        a, b = layer.get("default")
        return layer.base_layer(x) + layer.scaling["default"] * (x * masks[-1] / 0.75) @ a.T @ b.T

    monkeypatch.setattr(LoraLinear, "projection", lambda _: None)
    monkeypatch.setattr(LoraLinear, "forward", plain)
    close(run(True)[0], fused)
    assert not torch.equal(*masks[:2]) and masks[0].mean() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("rate", [0.0, 0.05, 0.9, 0.999999])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_dropout_mask_has_its_rate_and_follows_its_seed(rate, dtype):
    x = torch.ones(333, 999, dtype=dtype)  # not a whole number of 64-bit draws
    mask = dropout_mask(x, rate, 1)
    assert mask.dtype == dtype and set(mask.unique().tolist()) <= {0, 1}
    assert mask.float().mean() == pytest.approx(1 - rate, abs=4 * (rate * (1 - rate) / x.numel()) ** 0.5 + 2**-15)
    assert torch.equal(mask, dropout_mask(x, rate, 1))
    assert torch.equal(mask, dropout_mask(x, rate, 2)) == (rate == 0)


def test_nf4_without_bitsandbytes_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(LoraKitError, match="pip install bitsandbytes"):
        load(quantize="nf4")


def test_compiled_steps_give_the_same(monkeypatch):
    wanted, graphs, compile_ = loss_and_gradients(load_adapted("dream")), [], torch.compile
    monkeypatch.setattr(fused_steps, "compiled", fused_steps.compiled.__wrapped__)

    def backend(graph, _):  # traces whole graphs, without the minutes that building them takes
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_(f, **options, backend=backend, fullgraph=True))
    compiled, plain = load_adapted("dream", compile=True), load_adapted("dream")
    loss_and_gradients(plain)
    assert not graphs  # each model keeps its own choice
    compiled.enable_checkpointing()
    close(loss_and_gradients(compiled), wanted)
    assert len(graphs) >= 6


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"quantize": "nf4"}, {"kernels": "plain"}, {"device_map": "auto"}])
def test_gpu_equals_cpu(family, options):
    on_cpu = load_adapted(family, quantize=options.get("quantize"))
    on_gpu = load_adapted(family, device="cuda", **options)
    close(logits(on_gpu), logits(on_cpu), 1e-3)
    assert distance(loss_and_gradients(on_gpu)[1], loss_and_gradients(on_cpu)[1]) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_no_layer_waits_for_the_device(family):
    model = load_adapted(family, device="cuda", dtype="bf16")
    logits(model)  # builds the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        states = model.states([model.segment(ids) for ids in IDS])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert states.isfinite().all()


@pytest.mark.parametrize("name", ["dream", "llada2"])
def test_sixteen_bit_products_on_a_cpu_have_few_shapes_and_the_same_results(name, monkeypatch):
    model = load(name)
    model.add_adapter(rank=3)
    randomize(model)
    wanted = loss_and_gradients(model)
    for module in ("network.network", "layers.buckets"):  # in float32, where nothing is lost in rounding
        monkeypatch.setattr(f"lora_kit.{module}.needs_shape_buckets", lambda _: True)
    close(loss_and_gradients(model), wanted)
    rows = set()
    for block in parts_of(model).network.targets.blocks:
        model.module.get_submodule(block).register_forward_pre_hook(lambda _, inputs: rows.add(len(inputs[0])))
    with torch.no_grad():
        assert [len(model.logits([[5] * length])[0]) for length in range(65, 75)] == list(range(65, 75))
    assert rows == {80}


def test_sixteen_bit_products_of_experts_on_a_cpu_have_few_shapes(monkeypatch):
    x, matrices, rows, mm = torch.randn(200, 8), torch.randn(3, 8, 4), [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda x, *rest, **more: rows.append(len(x)) or mm(x, *rest, **more))
    found = buckets.grouped_product(x, matrices, torch.tensor([17, 87, 200]))
    assert rows == [32, 80, 113]  # the last has no rows to run on into
    close(found, torch.cat([part @ matrix for part, matrix in zip(x.split([17, 70, 113]), matrices, strict=True)]))


def test_a_decoding_pass_makes_few_launches():
    """On the meta device, which takes a GPU's path. A fused step counts once."""
    launches, inside = [], []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
            if not inside and not operation.is_view and "empty" not in str(operation) and "view" not in str(operation):
                launches.append(str(operation))
            return operation(*args, **kwargs or {})

    def fused(step):
        def call(*given, **options):
            launches.append(step.__name__)
            inside.append(step)
            result = step(*given, **options)
            inside.pop()
            return result

        return call

    model = load(dtype="bf16")
    model.add_adapter()
    model.module.to("meta")
    parts_of(model).network.kernels.steps = elementwise.Steps._make(map(fused, elementwise.EAGER))
    cache, segment = KeyValueCache(40), model.segment(np.arange(33))
    serving = Lean(Kernels()).serving([Share("default", 33, 33)], model.device)
    with torch.no_grad(), serving, pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", fused(F.scaled_dot_product_attention))
        model.states([segment], cache)
        launches.clear()
        with Counting():
            model.states([segment], cache)
    starts = [at for at, name in enumerate(launches) if name == "rms_norm"][::2]
    assert starts[2] - starts[1] <= 33, " ".join(launches[starts[1] : starts[2]])  # a layer, once the pass is planned


@pytest.mark.parametrize("family", ["dream", "llama"])
def test_a_model_that_takes_no_vectors_refuses_them(family, toys):
    model = load(toys(family))
    with pytest.raises(LoraKitError, match="takes no `vectors`"):
        model.states([dataclasses.replace(model.segment(IDS[0]), vectors=torch.ones(2, model.width))])
