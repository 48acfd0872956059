"""Full queues, clients that leave, failures and signals."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from lora_kit import Engine
from lora_kit.parts import parts_of
from lora_kit_serve import Server
from serve.serving import (
    HELLO,
    PATIENCE,
    Scripted,
    chat,
    complete,
    connect,
    fetch,
    joined,
    metric,
    script,
    send,
    served,
    texts,
    until,
)
from support import COMMAND, REFERENCE, ROOT, base, cli, load, load_adapted


@pytest.fixture
def narrow(plugins):
    """A server with one answer running and one waiting."""
    with served(script(load(), "Done"), decoder="scripted", batch_size=1, max_queue=1, max_passes=10**9) as client:
        try:
            yield client
        finally:
            Scripted.may_end.set()


def test_a_full_queue_gets_429_and_loses_nothing(narrow):
    streams = [chat(narrow, stream=True, mood="endless") for _ in range(2)]
    until(lambda: metric(narrow, "answers_running") == metric(narrow, "answers_waiting") == 1)
    with pytest.raises(openai.RateLimitError) as refused:
        chat(narrow)
    assert refused.value.response.headers["retry-after"] == "1"
    with pytest.raises(openai.BadRequestError, match="the limit is 2"):  # trying again would not help
        chat(narrow, n=3)
    Scripted.may_end.set()
    assert [*map(joined, streams), texts(chat(narrow))] == [["Done"]] * 3
    until(lambda: metric(narrow, 'answers_total{finish_reason="stop",model="toy"') == 3)
    until(lambda: metric(narrow, 'requests_total{path="/v1/chat/completions",status="200"') == 3)
    assert metric(narrow, 'requests_total{path="/v1/chat/completions",status="429"') == 1
    assert metric(narrow, "completion_tokens_total") == 3 * (len(Scripted.ids) + 1)
    assert metric(narrow, "time_to_first_text_seconds_count") == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(narrow, stream):
    body = {"messages": HELLO, "mood": "endless", "stream": stream}
    tokens = len(load().chat.encode(HELLO))
    running = send(narrow, "/v1/chat/completions", body)
    until(lambda: metric(narrow, "answers_running") == 1)
    waiting = send(narrow, "/v1/chat/completions", body)
    until(lambda: metric(narrow, "prompt_tokens_total") == 2 * tokens)
    for count, connection in enumerate((waiting, running), 1):
        connection.close()
        until(lambda n=count: metric(narrow, 'answers_total{finish_reason="cancelled"') == n)
    assert texts(chat(narrow, n=2)) == ["Done"] * 2
    assert metric(narrow, 'requests_total{path="/v1/chat/completions",status="499"') == 2


def test_a_failing_decoder_harms_no_other_request_and_leaks_nothing(plugins, caplog):
    with served(script(load(), "Done"), decoder="scripted", max_passes=10**9) as client:
        other = chat(client, stream=True, mood="endless")
        try:
            with pytest.raises(openai.InternalServerError) as whole:
                chat(client, mood="broken", n=2)
            with pytest.raises(openai.APIError, match="The server failed") as streamed:
                joined(chat(client, mood="mute", stream=True))
        finally:
            Scripted.may_end.set()
        assert joined(other) == ["Done"]
    assert "/secret" in caplog.text and "/secret" not in f"{whole.value.body}{streamed.value.body}"


def fail_on(model, token, after=0):
    """Make the model run out of memory that many calls after each one that holds this token."""
    left = -1

    def check(_, given):
        nonlocal left
        left = after if (given[0] == token).any() else left - 1
        if left == 0:
            raise MemoryError

    model.module.get_submodule(parts_of(model).network.targets.embedding).register_forward_pre_hook(check)


def test_a_failing_pass_harms_no_other_request(monkeypatch):
    model, options = load(), {"temperature": 1.0, "seed": 1, "end_penalty": 100, "max_new_tokens": 12}
    wanted, has_company = model.generate([HELLO], **options), threading.Event()
    fail_on(model, 319)
    step = Engine.step

    def together(engine):
        if len(engine) > 1:
            has_company.set()
        return step(engine) if has_company.wait(0.005) else []

    monkeypatch.setattr(Engine, "step", together)
    with served(model) as client:
        other = chat(client, stream=True, **options)
        with pytest.raises(openai.InternalServerError):
            complete(client, [319])
        assert joined(other) == wanted


@pytest.mark.parametrize(("family", "after"), [("dream", 0), ("llada2", 0), ("llama", 0), ("gemma2", 2)])
def test_the_engine_runs_a_failed_pass_again_one_request_at_a_time(family, after, toys):
    model, options = load(toys(family)), {"temperature": 1.0, "end_penalty": 100, "max_new_tokens": 6}
    wanted = model.generate_ids([[5, 6], [7], [8, 9]], **options)
    fail_on(model, 319, after)
    engine = Engine(model, isolate_errors=True)
    made = [engine.add(ids, stream=(at, 0), **options) for at, ids in enumerate([[5, 6], [319], [8, 9]])]
    assert {update.generation for update in engine.run()} == set(made)
    assert [made[0].ids, made[2].ids] == wanted[::2] and isinstance(made[1].error, MemoryError)
    (engine := Engine(model)).add([319], **options)
    with pytest.raises(MemoryError):
        list(engine.run())


def test_the_server_outlives_a_broken_engine(monkeypatch):
    with served(load()) as client:
        with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
            patch.setattr(Engine, "_admit", lambda _: 1 / 0)
            chat(client)
        assert chat(client).choices and fetch(client, "/health")[0] == 200


@pytest.mark.parametrize("signals", [1, 2])
def test_a_signal_lets_answers_finish_and_a_second_drops_them(signals, plugins, monkeypatch):
    script(load(), "Done")
    wait, found = Server._wait, []

    def client_side(url):
        try:
            with connect(url) as client:
                streams = [chat(client, model="model", stream=True, mood="endless") for _ in range(2)]
                signal.raise_signal(signal.SIGTERM)
                until(lambda: is_refused(client))
                signal.raise_signal(signal.SIGINT) if signals == 2 else Scripted.may_end.set()
                return [joined(stream) for stream in streams]
        finally:
            Scripted.may_end.set()

    before = signal.getsignal(signal.SIGTERM)
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(Server, "_wait", lambda own: (found.append(pool.submit(client_side, own.url)), wait(own)))
        cli("serve", base("dream"), "--port", 0, "--decoder", "scripted", "--batch-size", 1, "--max-passes", 10**9)
    assert signal.getsignal(signal.SIGTERM) == before
    if signals == 1:
        assert found[0].result() == [["Done"]] * 2  # the one that was waiting too
    else:
        assert "incomplete" in str(found[0].exception().__cause__ or found[0].exception())


def is_refused(client):
    try:
        return not fetch(client, "/health")
    except ConnectionError:
        return True


def test_a_loaded_model_is_left_as_it_was():
    model = load_adapted("dream")
    with served(model, lora={"other": REFERENCE / "dream/adapter"}) as client:
        assert texts(chat(client)) == texts(chat(client, model="other"))
    assert (model.active_adapter, set(model.notes)) == ("default", {None, "default"})


@pytest.mark.slow
def test_the_command_in_a_process_of_its_own_ends_well_on_sigterm():
    options = {"max_new_tokens": 200, "steps": 200, "end_penalty": 100}
    command = [*COMMAND, "serve", base("dream"), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            with connect(child.stdout.readline().strip()) as client:
                stream = chat(client, model="model", stream=True, **options)
                child.terminate()
                assert joined(stream) == load().generate([HELLO], **options)
            assert child.wait(PATIENCE) == 0
        finally:
            child.kill()


@pytest.mark.slow
def test_the_load_test_passes_at_toy_size():
    command = [sys.executable, "-m", "benchmarks", "serving", "--size", "toy", "--dtype", "fp32"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "114 answers, 114 of them equal" in done.stdout, done.stderr
