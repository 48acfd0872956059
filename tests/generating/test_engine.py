import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from checked_passes import alone, counted, with_adapters
from lora_kit import Engine, LoraKitError
from lora_kit.commands import DecodeSettings
from lora_kit.decoding import CanvasDecoder, Choice, TokenSampler
from lora_kit.decoding.job import Job
from lora_kit.plugin import Method, register
from support import base, cli, load, plugin_of, slow


@pytest.mark.parametrize("family", ["dream", "llada2", "llama", *slow("llada")])
def test_an_answer_never_depends_on_who_comes_and_goes(family, toys):
    plans = {"a": {"rank": 2}, "b": {"rank": 4, "targets": ["attention", "head"]}, "c": {"rank": 2, "dora": True}}
    model, rng = with_adapters(load(toys(family)), **plans), np.random.default_rng(0)
    engine, made = Engine(model, token_budget=160, batch_size=5), []
    for seed in range(24):
        prompt = [*range(20, 20 + rng.choice([0, 40])), *rng.integers(5, 300, rng.integers(1, 30))]
        options = {"adapter": [None, *plans][rng.integers(4)], "seed": seed, "max_new_tokens": int(rng.integers(1, 12))}
        options |= [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.8}][rng.integers(3)]
        if model.backbone.is_diffusion:
            options |= [{}, {"steps": 3}, {"guidance": 0.5, "steps": 4}, {"order": "random"}][rng.integers(4)]
        if model.pattern == "full":
            options["cache"] = ["none", "prefix", "dual"][rng.integers(3)]
        made.append((engine.add(prompt, **options), prompt, options))
        for _ in range(rng.integers(3)):
            engine.step()
        if seed % 7 == 6:
            made.pop()[0].cancel()
    list(engine.run())
    assert [(each.ids, each.error) for each, *_ in made] == [(alone(model, p, **o).ids, None) for _, p, o in made]
    assert engine._pool.cache.slots <= 8 * 160


def test_adapters_share_the_bases_products(monkeypatch):
    model, calls = with_adapters(load(), a={"rank": 2}, b={"rank": 4}), []
    linear = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *given: calls.append(1) or linear(*given))

    def products_for(*adapters):
        engine = Engine(model)
        options = {"max_new_tokens": 16, "steps": 1, "temperature": 1.0, "end_penalty": 99}
        made = [engine.add([5, 6, 7], adapter=name, **options) for name in adapters]
        calls.clear()
        list(engine.run())
        return len(calls), len({tuple(each.ids) for each in made})

    assert products_for("a", "b", None) == (15, 3) and products_for("a")[0] == 15


def test_a_long_answer_holds_nobody_up_and_passes_keep_to_the_budget():
    tokens = counted(model := load())
    engine = Engine(model, token_budget=80, batch_size=3)
    long = engine.add([5] * 8, max_new_tokens=32, steps=32, end_penalty=99)
    short = [engine.add([6 + n] * 12, max_new_tokens=8, steps=2, end_penalty=99) for n in range(6)]
    while not all(each.finish_reason for each in short):
        engine.step()
    assert tokens == [80] * 6 and long.passes == 6 and len(engine) == 1


def test_slots_are_reused():
    engine = Engine(load(), batch_size=2)
    for _ in range(20):
        engine.add([5] * 12, max_new_tokens=8, steps=2, cache="dual")
    list(engine.run())
    assert engine._pool.cache.slots == 40


def test_a_dropped_engine_frees_its_memory_at_once_though_its_answers_are_kept():
    engine = Engine(load())
    made = engine.add([5, 6], max_new_tokens=4, cache="dual")
    engine.step()
    cache = weakref.ref(engine._pool.cache)
    gc.disable()
    try:
        list(engine.run())
        del engine
        assert cache() is None and made.finish_reason
    finally:
        gc.enable()


def test_updates_rebuild_the_canvas_and_the_text():
    engine = Engine(model := load())
    made = engine.add("hi", max_new_tokens=24, steps=8, temperature=1.0, end_penalty=99)
    canvas, text = [model.mask_id] * 24, ""
    for update in engine.run():
        assert len(update.changes) == 3
        canvas, text = [update.changes.get(at, token) for at, token in enumerate(canvas)], text + update.text
    assert (canvas, text, made.passes, made.finish_reason) == (made.ids, model.chat.answer_text(made.ids), 8, "length")


@pytest.mark.parametrize("steps", [1, 24])
def test_a_stop_string_ends_the_text_and_is_never_streamed(steps):
    model, options = load(), {"max_new_tokens": 24, "steps": steps, "order": "left-to-right", "end_penalty": 99}
    model.allowed_tokens[:] = False
    model.allowed_tokens[model.tokenizer.convert_tokens_to_ids(list("abcdefgh"))] = True
    whole = alone(model, "hi", temperature=9.0, **options).text
    engine, stop = Engine(model), whole[9:12]
    made = engine.add("hi", stop=["never", stop], temperature=9.0, **options)
    assert "".join(update.text for update in engine.run()) == made.text == whole[: whole.index(stop)]
    assert made.finish_reason == "stop" and made.passes <= 12


def test_one_requests_failure_harms_no_other(plugins):
    class Broken(CanvasDecoder):
        def update(self, choice):
            raise ValueError("broken")

    register(plugin_of(decoders=lambda: [Method("broken", Broken)]), "broken")
    engine = Engine(model := with_adapters(load(), gone={}, nan={}))
    with torch.no_grad():
        list(model.adapter_tensors("nan").values())[-1].fill_(torch.nan)
    requests = {"adapter": None, "decoder": "broken"}, {"adapter": "gone"}, {"adapter": "nan"}, {"adapter": None}
    broken, gone, nan, fine = (engine.add([5, 6], max_new_tokens=4, **each) for each in requests)
    model.remove_adapter("gone")
    list(engine.run())
    assert str(broken.error) == "broken" and "was removed" in str(gone.error) and "not finite" in str(nan.error)
    assert fine.ids == alone(model, [5, 6], max_new_tokens=4, adapter=None).ids
    for name in ("other", ""):
        with pytest.raises(LoraKitError, match=f"no adapter '{name}'"):
            engine.add([5], adapter=name)


def test_settings_that_the_model_would_not_obey_are_refused_when_added(toys):
    for model, settings, problem in (
        ("llada2", load().decoding(cache="dual"), "always keeps a cache"),
        (toys("bert"), DecodeSettings(cache="dual"), "keeps no cache"),
        (toys("llama"), DecodeSettings(guidance=1), "is for diffusion backbones"),
        (toys("llama"), load().decoding(), "--decoder"),
    ):
        with pytest.raises(LoraKitError, match=problem):
            Engine(load(model)).add([5], settings)


def test_a_canvas_follows_any_kind_of_prompt():
    model = load()
    canvas, ids = [5, model.mask_id, 6], alone(model, "hi", max_new_tokens=1).decoder.request.prompt
    assert alone(model, "hi", canvas=canvas).ids == alone(model, ids, canvas=canvas).ids
    assert alone(model, [], canvas=canvas).ids[::2] == [5, 6]


def test_nothing_sorts_the_vocabulary():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            names.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    model, names = load(), set()
    with Recorder():
        model.generate_ids([[5, 6]], max_new_tokens=4, temperature=1.0, top_p=0.9)
    assert "searchsorted" in names and not names & {"sort", "argsort", "topk", "multinomial"}


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_removing_or_replacing_an_adapter_ends_its_own_requests_and_no_other(order, is_replaced):
    model, options = with_adapters(load(), a={"rank": 2}, b={"rank": 4}), {"max_new_tokens": 6, "end_penalty": 99}
    wanted, engine = alone(model, [5, 6], adapter="b", steps=6, **options).ids, Engine(model)
    made = {name: engine.add([5, 6], adapter=name, steps=6, **options) for name in order}
    engine.step()
    model.remove_adapter("a")
    if is_replaced:
        with_adapters(model, a={"rank": 2})
    assert made["a"] in {update.generation for update in engine.run()}
    assert made["b"].ids == wanted
    assert "'a' was removed" in str(made["a"].error) and made["a"].passes == 1


@pytest.mark.parametrize("member", ["sampler", "choose"])
@pytest.mark.parametrize("family", ["dream", "llama", "gemma2"])
def test_a_plugins_sampler_is_obeyed_in_a_batch(family, member, toys, plugins):
    class Sevens(TokenSampler):
        def __call__(self, logits):
            return Choice(torch.full((len(logits),), 7), *super().__call__(logits)[1:])

    model = load(toys(family))

    class WithSevens(type(Engine(model).add([5]).decoder)):
        def __init__(self, model, request):
            super().__init__(model, request)
            setattr(self, member, Sevens(model, request.settings, request.rng))

    register(plugin_of(decoders=lambda: [Method("sevens", WithSevens)]), "sevens")
    assert model.generate_ids([[5, 6], [8, 9]], decoder="sevens", max_new_tokens=3) == [[7, 7, 7]] * 2


@pytest.mark.parametrize("is_command", [False, True])
def test_the_work_around_the_passes_grows_in_step_with_the_samples(is_command):
    model, options = load(), ("--prompt", "Hi", "--temperature", 1, "--max-new-tokens", 1)

    def looks(samples):
        """How often any request is asked whether it has ended."""
        reasons, asked = weakref.WeakKeyDictionary(), []
        watched = property(lambda job: asked.append(1) or reasons[job], reasons.__setitem__)
        with mock.patch.object(Job, "finish_reason", watched, create=True):
            if is_command:
                cli("generate", base("dream"), *options, "--samples", samples)
            else:
                model.generate_ids([[5]], samples=samples, temperature=1.0, max_new_tokens=1)
        return len(asked)

    assert looks(640) < 11 * looks(64)
