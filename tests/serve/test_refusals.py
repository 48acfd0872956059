"""Bad requests get OpenAI's errors, and bad options keep a server from starting."""

import json
import socket

import openai
import pytest

import lora_kit
from lora_kit import LoraKitError
from lora_kit_serve import Server, listening, transport
from lora_kit_serve.settings import KEY_VARIABLE, ServeSettings
from serve.serving import HELLO, chat, complete, connect, fetch, script, send, served
from support import REFERENCE, ROOT, base, cli, load, reread_tokenizer

TOOL = {"type": "function", "function": {"name": "f"}}
STRICT = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"if": {}}}}}
ADAPTER = REFERENCE / "dream/adapter"


@pytest.fixture(scope="module")
def client():
    with served(load(), api_key="sesame", max_length=400) as client:
        yield client


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("ask", "fields", "param", "words"),
    [
        (chat, {"presence_penalty": 0.5}, "presence_penalty", "not supported"),
        (chat, {"logprobs": 1}, "logprobs", "cannot be 1. Give true or false."),
        (chat, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (complete, {"logprobs": 0, "echo": True}, "echo", "no logprobs"),
        (chat, {"reasoning_effort": "high"}, "reasoning_effort", "Only 'none' is supported."),
        (
            chat,
            {"stream_options": {"include_obfuscation": True}},
            "stream_options.include_obfuscation",
            "true. Only false",
        ),
        (chat, {"continue_final_message": True}, "continue_final_message", "from the assistant"),
        (chat, {"messages": [HELLO[0] | {"images": ["a.png"]}]}, "messages[0]", "its images is not supported"),
        (chat, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        (chat, {"tool_choice": "required"}, "tool_choice", "no such function"),
        (chat, {"tools": [TOOL | {"function": STRICT}]}, "tools", "'f' is strict"),
        (chat, {"best_of": 3}, "best_of", "equals n"),
        (chat, {"temprature": 1}, "temprature", "Did you mean 'temperature'"),
        (chat, {"suffix": "!"}, "suffix", "no field"),
        (chat, {"batch_size": 1}, "batch_size", "no field"),
        (chat, {"adapter": "/some/folder"}, "adapter", "no field"),
        (chat, {"chat_template_kwargs": {"mood": 1}}, "chat_template_kwargs", "has 'mood'"),
        (chat, {"temperature": -1}, "temperature", "temperature cannot be -1"),
        (chat, {"temperature": [1]}, "temperature", "a number"),
        (chat, {"decoder": "os:getcwd"}, "decoder", "Use: confidence"),
        (chat, {"max_tokens": 0}, "max_tokens", "Give 1 or more."),
        (chat, {"max_tokens": 3, "max_completion_tokens": 4}, "max_completion_tokens", "differ"),
        (chat, {"max_new_tokens": 10**30}, "messages", "maximum context length is 400"),
        (chat, {"n": 129}, "n", "128"),
        (chat, {"stop": ["a"] * 17}, "stop", "16"),
        (chat, {"messages": []}, "messages", "1 or more items"),
        (chat, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role", "'user'"),
        (chat, {"messages": [{"role": "user"}]}, "messages", "no content"),
        (chat, said([{"type": "image_url", "image_url": {"url": "a.png"}}]), "messages", "only text can be used"),
        (chat, said([{"type": "input_audio"}]), "messages[0].content[0].type", "'text'"),
        (chat, said("long " * 200_000), "messages", "no room"),
        (complete, {"prompt": "long " * 200_000}, "prompt", "no room"),
        (complete, {"suffix": "long " * 200_000}, "suffix", "no room"),
        (complete, {"prompt": [5] * 400}, "prompt", "400 tokens"),
        (chat, said("a\0"), "messages", "messages holds a NUL character. Remove it."),
        (chat, {"tools": [TOOL | {"function": {"name": "\0"}}]}, "tools", "tools holds a NUL"),
        (chat, {"chat_template_kwargs": {"a": "\0"}}, "chat_template_kwargs", "chat_template_kwargs holds a NUL"),
        (complete, {"suffix": "!", "end_penalty": 1}, "end_penalty", "does not apply"),
        (complete, {"prompt": ""}, "prompt", "empty"),
        (complete, {"prompt": [1, -1]}, "prompt", "token ids must lie"),
        (complete, {"prompt": [1, "a"]}, "prompt", "a list of token ids"),
        (complete, {"prompt": ["a"] * 65, "n": 2}, "n", "130 answers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_refused_by_name(client, ask, fields, param, words):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as refused:
            ask(client, stream=stream, **fields)
        error, message = refused.value, refused.value.body["message"]
        assert (error.param, error.type) == (param, "invalid_request_error")
        assert words in message and len(message) < 400 and "--" not in message
        assert "input should" not in message.lower()


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b'{"prompt": "a"', 400),
        ("/v1/completions", b'["a"]', 400),
        ("/v1/completions", b"{}", 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("/v1/completions", b'{"prompt": "a", "temperature": 1e999}', 400),
        ("/v1/completions", b"[" * 50_000, 400),
        ("/v1/completions", b" " * (transport.MOST_BYTES + 1), 413),
        ("/v1/completions", [b" " * (1 << 20)] * 5, 413),  # in chunks, with no length
        ("/v1/chat/completions", b'{"messages": [{"role": "user", "content": [%b{}]}]}' % (b"{}," * 1_300_000), 413),
        ("/v1/chat/completions", b'{"messages": [{"role": "user", "content": [%b0]}]}' % (b"0," * 1_300_000), 400),
        ("/v1/responses", b'{"input": "a", "previous_response_id": "resp_1"}', 400),
        ("/v1/responses", b'{"input": [{"type": "item_reference", "id": "a"}]}', 400),
        ("/v1/completions", None, 405),
        ("/v1/embeddings", b"{}", 404),
        ("/v1/models/other", None, 404),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_a_bad_request_gets_an_openai_error(client, path, body, status):
    found, text = fetch(client, path, body)
    assert (found, json.loads(text)["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert complete(client).choices


def test_a_chat_that_the_template_refuses_gets_advice_that_a_client_can_follow():
    model = load()
    picky = "{% if messages[-1].content == 'bad' %}{{ raise_exception('Not that.') }}{% endif %}"
    model.tokenizer.chat_template = picky + model.tokenizer.chat_template
    reread_tokenizer(model)
    with served(model) as client, pytest.raises(openai.BadRequestError) as refused:
        chat(client, **said("bad"))
    assert refused.value.body["message"].endswith("('Not that.'). Change the messages or the tools.")


def test_a_body_must_be_declared_as_json_and_arrive(client, monkeypatch):
    assert fetch(client, "/v1/completions", {"prompt": "a"}, **{"Content-Type": "text/plain"})[0] == 415
    monkeypatch.setattr(transport, "BODY_SECONDS", 0.01)
    assert fetch(client, "/v1/completions", b"{", **{"Content-Length": "9"})[0] == 408


def test_no_request_can_name_a_path(client, plugins):
    with pytest.raises(openai.NotFoundError, match="Use one of: toy") as refused:
        chat(client, model=str(ADAPTER))
    assert refused.value.code == "model_not_found"
    with served(script(load(), "Hi"), decoder="scripted") as scripted:
        assert chat(scripted, mood="calm", stride=2).choices[0].message.content == "Hi"
        with pytest.raises(openai.BadRequestError, match="notes_file cannot be"):
            chat(scripted, notes_file="notes.txt")


def test_all_but_health_needs_the_key(client):
    with connect(client.base_url, "wrong") as stranger:
        with pytest.raises(openai.AuthenticationError):
            chat(stranger)
        assert [fetch(stranger, path)[0] for path in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]
    for header in ("", "sesame", "Bearer sésame"):
        connection = send(client, "/v1/chat/completions", {"messages": HELLO}, Authorization=header)
        assert connection.getresponse().status == 401
        connection.close()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_listening_beyond_loopback_needs_a_key_or_the_flag(host, monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("nothing may be bound"))
    assert "--allow-unauthenticated" in cli("serve", "no-model", "--host", host, succeeds=False).err
    assert "is empty" in cli("serve", "no-model", "--host", host, "--api-key", "", succeeds=False).err
    for options in ({"api_key": "k"}, {"allow_unauthenticated": True}):
        assert listening.find_address(ServeSettings(host=host, **options))[1][0] in ("0.0.0.0", "::")
    monkeypatch.setenv(KEY_VARIABLE, "k")
    assert listening.find_key(ServeSettings()) == "k" and listening.find_address(ServeSettings(host=host))


def test_the_default_is_loopback():
    assert listening.find_address(ServeSettings())[1] == ("127.0.0.1", 8000)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--lora", ADAPTER], "Write NAME=DIR"),
        (["--lora", f"a={ADAPTER}"] * 2, "twice"),
        (["--lora", f"model={ADAPTER}"], "Two models would be served as 'model'"),
        (["--lora-folder", ADAPTER], "is an adapter itself"),
        (["--allow-origin", "example.com"], "a scheme and a host"),
        (["--samples", 2], "its own `n`"),
        (["--max-length", 1 << 20], "over the model's limit"),
        (["--decoder", "other"], "--decoder cannot be"),
        (["--parallel", "tp"], "one process"),
    ],
)
def test_a_bad_option_stops_the_start(arguments, words, monkeypatch):
    monkeypatch.setattr(Server, "_wait", lambda _: pytest.fail("it started"))
    assert words in cli("serve", base("dream"), "--port", 0, *arguments, succeeds=False).err


@pytest.mark.parametrize("folder", [REFERENCE / "absent", REFERENCE / "dream", REFERENCE / "llada/adapter"])
def test_a_bad_adapter_is_found_before_the_base_is_read(folder, monkeypatch):
    monkeypatch.setattr(lora_kit.LazyModel, "load", lambda _: pytest.fail("the base was read"))
    adapters = ["--lora", f"good={ADAPTER}", "--lora", f"bad={folder}"]
    said = cli("serve", base("dream"), "--port", 0, "--attention", "sdpa", *adapters, succeeds=False).err
    assert "--lora bad: " in said and str(folder) in said


@pytest.mark.parametrize("plan", [{"dora": True}, {"modules_to_save": ["norm"]}])
def test_that_check_passes_several_adapters_of_other_kinds(plan, tmp_path):
    model = load()
    model.add_adapter(**plan)
    model.save_adapter(tmp_path)
    with served(base("dream"), lora={"a": tmp_path, "b": tmp_path}) as client:
        assert chat(client, model="b").choices


def test_an_adapter_of_another_base_is_served_only_if_that_is_allowed(tmp_path):
    for seed in (1, 2):
        lora_kit.init("dream", tmp_path / f"base{seed}", seed=seed)
    model = load(tmp_path / "base1")
    model.add_adapter()
    model.save_adapter(tmp_path / "adapter")
    lora = {"other": tmp_path / "adapter"}
    with pytest.raises(LoraKitError, match=r"--lora other: .* pass --allow-different-base"):
        Server(tmp_path / "base2", lora=lora, port=0)
    with served(tmp_path / "base2", lora=lora, allow_different_base=True) as client:
        assert chat(client, model="other").choices


def test_a_taken_port_is_found_before_the_model_is_read(client):
    with pytest.raises(LoraKitError, match="Choose another --port"):
        Server("no-model", port=client.base_url.port)


def test_an_adapter_and_its_base_are_named_after_their_folders():
    with served(base("dream"), adapter=ADAPTER, served_model_name=None) as client:
        assert [each.id for each in client.models.list()] == ["adapter", "model"]
        status, text = fetch(client, "/v1/completions", {"prompt": "a"})
        assert (status, json.loads(text)["model"]) == (200, "adapter") and str(ROOT) not in text


def test_a_web_page_needs_the_operators_leave():
    page, body = {"Origin": "https://page.example"}, {"prompt": "a"}
    with served(load()) as client:
        assert [fetch(client, *each, **page)[0] for each in (["/v1/completions", body], ["/v1/models"])] == [403, 403]
        assert fetch(client, "/v1/completions", body, Host="behind.a.proxy")[0] == 200
    with served(load(), allow_origin="https://Page.example/", api_key="k") as client:
        url, asking = f"{client.base_url}completions", {"Access-Control-Request-Method": "POST"}
        with openai.DefaultHttpxClient(trust_env=False) as browser:
            for reply in (browser.options(url, headers=page | asking), browser.post(url, headers=page, json=body)):
                assert reply.headers["access-control-allow-origin"] == page["Origin"]
            assert (
                "access-control-allow-origin"
                not in browser.options(url, headers={"Origin": "https://b.example"} | asking).headers
            )
