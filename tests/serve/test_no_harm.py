"""No request or client holds up another, and adapters change while the server runs."""

import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import lora_kit
from lora_kit import Engine, LoraKitError
from lora_kit.decoding import AutoregressiveDecoder
from lora_kit.plugin import Method, register
from lora_kit_serve import Server, connections, watching
from lora_kit_structured import settings
from serve.serving import (
    HELLO,
    PATIENCE,
    Scripted,
    chat,
    complete,
    fetch,
    joined,
    metric,
    script,
    send,
    served,
    texts,
    until,
)
from support import base, load, plugin_of, randomize, toy_data

LONG = {"max_new_tokens": 12, "end_penalty": 100}


def test_requests_for_many_answers_leave_places_for_others(plugins):
    with served(script(load(), "Done"), decoder="scripted", batch_size=4, max_passes=10**9) as client:
        streams = [chat(client, stream=True, mood="endless", n=32) for _ in range(2)]
        try:
            assert texts(chat(client)) == ["Done"]
        finally:
            Scripted.may_end.set()
        assert [joined(each) for each in streams] == [["Done"] * 32] * 2


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("sdar", {}), ("sdar", {"guidance": 0.5})])
def test_long_answers_take_their_slots_late_and_keep_no_short_one_out(family, options, toys, checked):
    model, options = load(toys(family)), options | {"max_new_tokens": 60, "end_penalty": 100, "temperature": 1.0}
    wanted = model.generate_ids([[5, 6 + n] for n in range(3)], **options)
    engine = Engine(model, token_budget=16, first_slots=8)  # the cache holds 128, and one or two whole answers
    long = [engine.add([5, 6 + n], stream=(n, 0), **options) for n in range(3)]
    while len(long[0].ids) < 24:
        engine.step()
    short = engine.add([7], max_new_tokens=2)
    while not short.finish_reason:
        engine.step()
    assert not any(each.finish_reason for each in long)
    list(engine.run())
    assert [each.ids for each in long] == wanted


def test_a_known_schema_does_not_wait_for_new_ones(monkeypatch):
    compile_apart, may_end, begun = settings.compile_apart, threading.Event(), threading.Event()

    def slowly(source):
        if "slow" in source.text:
            begun.set()
            may_end.wait(PATIENCE)
        return compile_apart(source._replace(text="[ab]"))

    monkeypatch.setattr(settings, "compile_apart", slowly)
    with served(load()) as client, ThreadPoolExecutor(12) as pool:
        assert chat(client, regex="known").choices
        waiting = [pool.submit(chat, client, regex=f"slow{n}") for n in range(12)]
        try:
            until(lambda: begun.is_set() and metric(client, "answers_waiting") == 12)
            assert chat(client, regex="known", temperature=1.0).choices
        finally:
            may_end.set()
        assert all(each.result().choices for each in waiting)


def test_a_group_with_long_answers_sits_out_passes():
    engine = Engine(load(), token_budget=256, batch_size=16)
    large = [engine.add([5] * 90, max_new_tokens=30, end_penalty=100) for _ in range(4)]
    small = engine.add([5], max_new_tokens=14, end_penalty=100)
    for each in large:
        each.group = "large"
    while not small.finish_reason:
        engine.step()
    assert 1 <= sum(each.passes for each in large) <= 3
    list(engine.run())
    assert [len(each.ids) for each in large] == [30] * 4


@pytest.mark.parametrize("name", ["nemotron", "diffusion-gemma"])
def test_a_huge_block_is_refused(name, tmp_path):
    with pytest.raises(LoraKitError, match="--block-length is over 1,024"):
        load(lora_kit.init(name, tmp_path / "toy")).generate(["Hi"], block_length=10**9)


class Greedy(AutoregressiveDecoder):
    def __init__(self, model, request):
        super().__init__(model, request)
        self.cache_length *= request.settings.top_k or 1

    def segments(self):
        return super().segments() * 10**4


def test_whatever_a_plugin_asks_for_is_bounded(toys, plugins):
    register(plugin_of(decoders=lambda: [Method("greedy", Greedy)]), "greed")
    with served(script(load(toys("llama")), "Done"), max_length=100) as client:
        for fields in ({"decoder": "greedy"}, {"decoder": "greedy", "top_k": 10**6}):
            with pytest.raises(openai.BadRequestError, match="the limit is 2,248"):
                chat(client, **fields)
        with pytest.raises(openai.BadRequestError, match="over 280 passes"):
            chat(client, decoder="scripted", stride=0)
        assert chat(client).choices


def test_idle_and_half_sent_connections_are_dropped(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.3)
    with served(load()) as client:
        address = client.base_url.host, client.base_url.port
        with socket.create_connection(address, 60) as idle, socket.create_connection(address, 60) as half:
            half.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a")
            assert idle.recv(1) == half.recv(1) == b""


def test_a_client_that_stops_reading_loses_its_places_and_cannot_keep_the_server_open(plugins, monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 10**6)
    body = {"prompt": "x " * 50_000, "echo": True, "n": 128, "stream": True, "max_tokens": 8}
    model = script(load(), "Done")
    model.max_length = 1 << 20
    with served(model, decoder="scripted", stride=9, max_length=200_000, batch_size=16, max_queue=112) as client:
        stalled = send(client, "/v1/completions", body)
        until(lambda: metric(client, "answers_total") == 128)
        assert metric(client, 'requests_total{path="/v1/completions"') == 0 and len(chat(client, n=128).choices) == 128
        monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.1)
        until(lambda: metric(client, 'dropped_connections_total{cause="unread"') == 1)
    stalled.close()


@pytest.fixture
def versions(tmp_path):
    """Two adapters' folders, each with its answer."""
    model, found = load(), {}
    for seed in (1, 2):
        model.add_adapter(f"v{seed}", rank=2 * seed, seed=seed)
        randomize(model, seed=seed)
        model.save_adapter(tmp_path / f"v{seed}")
        found[tmp_path / f"v{seed}"] = model.generate([HELLO], **LONG)
    return found


def test_adapters_come_change_and_go_with_no_lost_request(versions, tmp_path, monkeypatch, plugins, caplog):
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.02)
    (folder := tmp_path / "adapters").mkdir()
    (first, old), (second, new) = versions.items()
    model = script(load(), "Done")
    with served(model, lora_folder=folder, max_passes=10**9) as client, ThreadPoolExecutor(1) as pool:
        shutil.copytree(first, folder / "mine")
        until(lambda: "mine" in [each.id for each in client.models.list()])
        assert texts(chat(client, model="mine", **LONG)) == old != new
        waiting = pool.submit(chat, client, model="mine", decoder="scripted", mood="endless")
        until(lambda: metric(client, "answers_running") == 1)
        try:
            (folder / "mine/adapter_model.safetensors").write_bytes(b"half a file")
            until(lambda: "Its earlier version stays" in caplog.text)
            shutil.copytree(second, folder / "mine", dirs_exist_ok=True)
            until(lambda: [old, new].index(texts(chat(client, model="mine", **LONG))))  # any other answer raises
            shutil.rmtree(folder / "mine")
            until(lambda: len(client.models.list().data) == 1)
            until(lambda: len(model.adapter_info) == 2)  # the base, and the version that is in use
        finally:
            Scripted.may_end.set()
        assert texts(waiting.result()) == ["Done"]
        until(lambda: len(model.adapter_info) == 1)
        with pytest.raises(openai.NotFoundError):
            chat(client, model=f"../{first.name}")


def test_with_new_tokens_each_model_answers_as_alone_or_is_refused(versions, tmp_path):
    tokens, plain = tmp_path / "tokens", next(iter(versions))
    lora_kit.train(base("dream"), toy_data(tmp_path / "rows.jsonl", 2), tokens, add_tokens="Hello", steps=1)
    wanted = load(tokens).generate([HELLO], **LONG)
    for given, lora in ((tokens, {}), (base("dream"), {"toy": tokens})):
        with served(given, lora=lora, served_model_name=None if lora else "toy") as client:
            assert texts(chat(client, **LONG)) == wanted and [each.id for each in client.models.list()] == ["toy"]
            assert '"model":"toy"' in fetch(client, "/v1/completions", {"prompt": "a"})[1]
            with pytest.raises(openai.NotFoundError, match="changes its tokens"):
                complete(client, model="model")
    for given, lora in (
        (tokens, {"a": plain}),
        (base("dream"), {"a": tokens, "b": plain}),
        (base("dream"), {"a": plain, "b": tokens}),
    ):
        with pytest.raises(LoraKitError, match=f"--lora {max(lora)}: "):
            Server(given, lora=lora, port=0)
