"""The lean path against the path that training takes, pass by pass."""

import contextlib
import copy
import pickle
import sys
import weakref
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_hook

import lora_kit
from checked_passes import PLANS, alone, traffic, with_adapters
from lora_kit import Engine
from lora_kit.builtin.kernels import nf4, onednn
from lora_kit.builtin.kernels.pages import release_mapped
from lora_kit.builtin.kernels.stand_in import StandIn
from lora_kit.layers import Kernels, NF4Weight, Rotary, grouped_products, products
from lora_kit.parts import parts_of
from support import close, load, logits, slow, toy_data


@pytest.mark.parametrize("family", ["llada", "sdar_moe", "qwen2", "qwen3", "gpt2", *slow("llama", "olmo2")])
def test_every_pass_matches_while_adapters_swap_places(family, toys, checked):
    traffic(Engine(with_adapters(load(toys(family)), **PLANS), batch_size=2), [None, *PLANS])
    assert max(map(len, checked)) == (1 if family == "gpt2" else 2)  # whose layers are PEFT's own


@pytest.mark.parametrize("options", [{"quantize": "nf4"}, {"dtype": "bf16"}])
def test_other_precisions(options, native_bfloat16, checked):
    traffic(Engine(with_adapters(load(**options), **PLANS)), list(PLANS), 3, cache="dual")
    assert max(map(len, checked)) > 1


def test_a_causal_checkpoint_leaves_transformers_blocks_aside_unless_they_have_hooks(toys, monkeypatch):
    model, calls = load(toys("llama")), []
    block = model.module.model.layers[1]
    forward = type(block).forward
    monkeypatch.setattr(type(block), "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    plain = alone(model, [5, 6, 7], max_new_tokens=6, end_penalty=99).ids
    assert not calls
    with block.mlp.register_forward_hook(lambda _, __, output: -output):
        assert alone(model, [5, 6, 7], max_new_tokens=6, end_penalty=99).ids != plain and calls


@pytest.mark.parametrize("change", ["a subclass", "a wrapper", "the head's forward", "a global hook", "a late hook"])
def test_a_users_own_code_in_a_model_is_run(change, toys):
    model, calls = load(toys("llama")), []
    block, head, engine = model.module.model.layers[1], model.module.lm_head, Engine(model)
    mlp, forward = block.mlp, type(block.mlp).forward
    made = engine.add([5, 6, 7], max_new_tokens=4, end_penalty=99)
    with contextlib.ExitStack() as stack:
        if change == "a subclass":
            mlp.__class__ = type("Own", (type(mlp),), {"forward": lambda *given: calls.append(1) or forward(*given)})
        elif change == "a wrapper":
            block.mlp = type("Own", (torch.nn.Module,), {"forward": lambda _, x: calls.append(1) or mlp(x)})()
        elif change == "the head's forward":
            head.forward = lambda x: calls.append(1) or x @ head.weight.T
        elif change == "a global hook":
            stack.enter_context(register_module_forward_hook(lambda own, *_: calls.append(1) if own is mlp else None))
        else:
            calls.append(engine.step())
            mlp.register_forward_hook(lambda *_: calls.append(1))
        list(engine.run())
    assert len(calls) == made.passes == 4


def test_an_idle_engine_notices_training_hooks_and_merging(checked):
    engine = Engine(model := with_adapters(load(), a={"rank": 2}))
    layer = model.module.model["layers"][0].mlp
    for change in (
        lambda: [tensor.data.mul_(3) for tensor in model.adapter_tensors().values()],
        lambda: layer.up_proj.register_forward_hook(lambda _, __, output: 2 * output),
        lambda: setattr(layer.down_proj.base_layer.weight, "data", layer.down_proj.base_layer.weight * 2),
        model.merge_adapter,
        lambda: with_adapters(model, b={"rank": 3}),
    ):
        change()
        traffic(engine, [...], 1)
    assert checked[-1] == ["b"]


@pytest.mark.parametrize(("rows", "outputs"), [(1, 12), (1, 13), (5, 12), (5, 13), (3, 2)])
def test_a_product_shared_among_threads(rows, outputs, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    x, weight, bias = torch.randn(rows, 8), torch.randn(outputs, 8), torch.randn(outputs)
    (found,) = Kernels().products([weight], [bias], torch.float32)(x)
    close((found, products.multiply(x, weight, bias)), (x @ weight.T + bias,) * 2, 1e-5)


def test_few_rows_for_many_experts():
    sizes = torch.tensor([0, 3, 1, 0] * 10)
    x, weight = torch.randn(40, 24), torch.randn(40, 9, 24)
    with torch.no_grad():
        found = grouped_products.TORCH.product(x, weight.mT, sizes.cumsum(0).int())
    close(found, torch.einsum("ri,roi->ro", x, weight.repeat_interleave(sizes, 0)), 1e-5)


def test_nf4_takes_the_fused_product_where_it_passed_its_trial(checked, monkeypatch):
    cpu, multiply, calls = torch.device("cpu"), NF4Weight.multiply, []
    assert nf4.try_fused_nf4(cpu, torch.float32) is None
    monkeypatch.setattr(NF4Weight, "multiply", lambda *a, **k: calls.append(1) or multiply(*a, **k))
    model = with_adapters(load(quantize="nf4"), a={"rank": 2})
    parts_of(model).network.kernels.fuses_nf4 = True
    traffic(Engine(model), ["a"], 1)
    assert len(calls) == 12 * len(checked)  # all but the two whose rows are no whole blocks
    monkeypatch.setattr(NF4Weight, "multiply", lambda *a: multiply(*a) * 0.9)
    assert "was off" in nf4.try_fused_nf4(cpu, torch.float32)


packs = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def eager_to_pack(monkeypatch):
    monkeypatch.setattr(onednn, "_LEAST_VALUES", 1)
    monkeypatch.setattr(onednn, "_PASSES_BEFORE", 0)


def answer(model):
    return alone(model, [5, 6, 7, 8], max_new_tokens=12, end_penalty=99).ids


def count_packed(model):
    return sum(isinstance(each, StandIn) for each in model.module.parameters())


@packs
@pytest.mark.parametrize(("family", "count"), [("dream", 15), ("llama", 14)])  # a tied head stays as it is
def test_packed_weights_give_the_same_answers_and_come_back_whole(family, count, toys, eager_to_pack):
    model, plain = (with_adapters(load(toys(family), kernels=each), a={"rank": 2}) for each in ("auto", "plain"))
    assert answer(model) == answer(plain) and (count_packed(model), count_packed(plain)) == (count, 0)
    with_adapters(model, b={"rank": 2}).set_adapter("a")
    assert count_packed(model) == count and torch.equal(logits(model), logits(plain)) and not count_packed(model)


@packs
@pytest.mark.parametrize("rows", [1, 2, 17, 200])
def test_a_weight_that_is_not_packed_swaps_roles_with_few_rows(rows, eager_to_pack, monkeypatch):
    swapped, calls = onednn.swapped_product, []
    monkeypatch.setattr(onednn, "swapped_product", lambda *given: lambda x: calls.append(1) or swapped(*given)(x))
    (chooser := parts_of(load()).network.kernels).before_training()
    x, weight, bias = torch.randn(rows, 60)[:, ::2], torch.randn(50, 30), torch.randn(50)
    (found,) = chooser.products([weight], [bias], torch.float32)(x)
    close(found, x @ weight.T + bias)
    assert found.is_contiguous() and bool(calls) == (rows in (2, 17))


@packs
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "read",
    [
        lambda layer: layer.state_dict()["weight"],
        lambda layer: copy.deepcopy(layer).weight,
        lambda layer: pickle.loads(pickle.dumps(layer.weight)),
        lambda layer: torch.cat(tensors=[layer.weight]),
        lambda layer: torch.from_numpy(layer.weight.numpy()),
        lambda layer: torch.tensor(layer.weight) + 0 * layer.weight,
        lambda layer: torch.as_tensor(layer.weight, dtype=torch.float64).float() + 0 * layer.weight,
        lambda layer: layer.double().weight.float(),
    ],
)
def test_whatever_reads_a_packed_weight_finds_its_values(read, eager_to_pack):
    layer = (model := load()).module.model["layers"][0].self_attn.k_proj
    values = layer.weight.clone()
    answer(model)
    assert count_packed(model) == 15 and torch.equal(read(layer), values) and type(layer.weight) is torch.nn.Parameter


@packs
@pytest.mark.parametrize("through_a_view", [False, True])
def test_a_write_reaches_the_next_pass(through_a_view, eager_to_pack):
    model, plain = load(), load(kernels="plain")
    weight, twin = (each.module.model["layers"][0].mlp.up_proj.weight for each in (model, plain))
    written, before = weight.detach() if through_a_view else weight, answer(model)
    for each in (written, twin):
        each.data.mul_(-8)
    assert answer(model) == answer(plain) != before


@packs
def test_an_interrupted_unpacking_loses_nothing_and_a_finished_one_frees_the_copy(eager_to_pack, monkeypatch):
    engine = Engine(model := load())
    weight = model.module.model["layers"][0].mlp.down_proj.weight
    values = weight.clone()
    traffic(engine, [None], 1)
    packed = weakref.ref(weight.values_of.matrix.packed)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "split_with_sizes_copy", mock.Mock(side_effect=KeyboardInterrupt))
        weight.sum()
    assert torch.equal(weight, values) and packed() is None


@packs
def test_packing_under_inference_mode_leaves_the_model_trainable_and_outputs_contiguous(eager_to_pack, monkeypatch):
    model, layouts = load(), set()
    _view, rotate = model.module.model["layers"][0].mlp.up_proj.weight.detach(), Rotary.__call__
    monkeypatch.setattr(
        Rotary, "__call__", lambda self, x, batch: layouts.add(x.is_contiguous()) or rotate(self, x, batch)
    )
    with torch.inference_mode():
        answer(model)
        assert count_packed(model) == 13 and layouts == {True}
        logits(model)
    assert not any(each.is_inference() for each in model.module.parameters())


@packs
def test_weights_that_other_work_keeps_taking_back_stay_unpacked(eager_to_pack):
    model, counts = load(), []
    for _ in range(5):
        counts.append(answer(model) and count_packed(model))
        logits(model)
    assert counts == [15, 15, 15, 0, 0]


@packs
def test_float32_packs_once_that_has_been_earned_and_never_in_training(monkeypatch, tmp_path):
    monkeypatch.setattr(onednn, "_LEAST_VALUES", 1)
    model, options = load(), {"max_new_tokens": 40, "steps": 40, "end_penalty": 99}
    first = alone(model, [5, 6], **options).ids
    assert not count_packed(model) and alone(model, [5, 6], **options).ids == first and count_packed(model) == 15
    lora_kit.train(model, toy_data(tmp_path / "rows.jsonl"), tmp_path / "run", steps=1)
    assert answer(model) and not count_packed(model)


@pytest.mark.parametrize(("dtype", "passes"), [(torch.float32, [None, 64]), (torch.bfloat16, [1, 32])])
def test_when_packing_begins_for_passes_of_one_token_and_of_eight(dtype, passes):
    def passes_until_packed(tokens):
        packed = onednn.PackedWeights(dtype, ())
        return next((count for count in range(1, 200) if packed.count_pass(tokens) or packed.version), None)

    assert [passes_until_packed(1), passes_until_packed(8)] == passes


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_only_pages_that_a_file_holds_are_handed_back(tmp_path):
    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path == path)

    save_file({"weight": (values := torch.randn(512, 1024))}, path := str(tmp_path / "weights"))
    weight, wanted = load_file(path)["weight"], values.clone()
    assert torch.equal(weight, wanted) and resident() >= weight.nbytes
    release_mapped(weight.data_ptr(), weight.nbytes)
    assert resident() < weight.nbytes / 8 and torch.equal(weight, wanted)
    weight[300] = values[300] = wanted[300] = 7
    for each in (weight, values):
        release_mapped(each.data_ptr(), each.nbytes)
        assert torch.equal(each, wanted)
