"""Synthetic conversations and tokenizers, and a comparison of our examples with `apply_chat_template`."""

import datetime
import functools
import itertools
import re
from types import SimpleNamespace

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from lora_kit.common import WarnOnce
from lora_kit.data.chat import ChatFormat
from lora_kit.data.examples import Encoder
from lora_kit.data.reading.rows import Notices
from lora_kit.data.reading.standard import Conversation
from lora_kit.settings import DataSettings, SourceSettings

WORDS = ["the", "tea", "is", "wet", "Yes", "42", "naïve", "雨", "a<b", "(so)", "x=1", "assistant", "user"]
SCHEMA = {"type": "object", "properties": {"item": {"type": "string", "description": "What."}}, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "price", "description": "Looks it up.", "parameters": SCHEMA}}]
KINDS = ("bytes", "metaspace", "prepend")


@functools.cache
def _trained(kind):
    """Byte-level BPE, and SentencePiece's two ways of adding a leading space. All have merges."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    alphabet = [*map(chr, range(32, 127)), "\n", "\t", "▁", *"".join(WORDS)]
    if kind == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    corpus = [" ".join(WORDS * 2), *WORDS, *["a\n\n", "\n\n\n", ":\n"] * 2] * 2
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(special_tokens=["<unk>"], initial_alphabet=alphabet, show_progress=False)
    )
    if kind == "prepend":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer.to_str()


def chat_format(template, kind="bytes", controls=None, eos="</s>", end_tokens=(), **options):
    backend = Tokenizer.from_str(_trained(kind))
    controls = re.findall(r"<\|\w+\|>", template) if controls is None else controls
    backend.add_special_tokens([AddedToken(each, normalized=False) for each in sorted({"<s>", eos, *controls})])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, bos_token="<s>", chat_template=template
    )
    backbone = SimpleNamespace(end_tokens=end_tokens, pattern="causal")
    return ChatFormat(tokenizer, backbone, SimpleNamespace(folder=None), SourceSettings(**options), None, WarnOnce())


def encode(chat, messages, tools=None, is_causal=False, max_length=100_000):
    """The examples and the notices."""
    encoder, notices = Encoder(chat, is_causal, None, False, None, max_length, DataSettings()), Notices()
    return encoder.encode(Conversation("here", messages, tools, notices=notices)), list(notices.lines().values())


def marked(chat, example):
    """An example's text, with brackets around what is supervised."""
    runs = itertools.groupby(zip(example.ids.tolist(), example.answer, strict=True), lambda pair: pair[1])
    return "".join(("⟦{}⟧" if on else "{}").format(chat.vocabulary.show(i for i, _ in run)) for on, run in runs)


def conversation(rng):
    """Messages and tools. Each text holds a tag of its own, such as A3z, by which it is found again."""
    numbers = itertools.count()

    def text(letter):
        words = [*rng.choices(WORDS, k=rng.randrange(4)), f"{letter}{next(numbers)}z"]
        rng.shuffle(words)
        return rng.choice([" ", " ", "\n"]).join(words) + rng.choice(["", "", ".", "\n"])

    def answer(**fields):
        message = {"role": "assistant", **fields}
        if style == "field" and rng.random() < 0.7:
            message["reasoning_content"] = text("T").strip()
        elif style == "inline" and message["content"] and rng.random() < 0.7:
            message["content"] = f"<think>\n{text('T').strip()}\n</think>\n\n{message['content']}"
        return message | ({"weight": 0} if rng.random() < 0.15 else {})

    style, has_tools = rng.choice([None, None, "field", "inline"]), rng.random() < 0.35
    messages = [{"role": "system", "content": text("S")}] if rng.random() < 0.4 else []
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text("Q")})
        if has_tools and rng.random() < 0.7:
            ids = [f"id{next(numbers):07}" for _ in range(rng.choice([1, 1, 2]))]
            functions = [{"name": "price", "arguments": {"item": f"C{next(numbers)}z"}} for _ in ids]
            calls = [{"type": "function", "function": f, "id": i} for f, i in zip(functions, ids, strict=True)]
            messages.append(answer(content="", tool_calls=calls))
            messages += [{"role": "tool", "content": text("R"), "name": "price", "tool_call_id": i} for i in ids]
        messages.append(answer(content=text("A")))
    messages[-1].pop("weight", None)
    return messages, TOOLS if has_tools else None


def tags(value):
    return set(re.findall(r"[SQATCR]\d+z", str(value)))


def compare(chat, messages, tools):
    """Assert all that must hold of a conversation's examples. Returns how many had exactly the template's ids.

    The others are those that the template alone refuses, or of which it loses some text or breaks a <think> block.
    """
    tokenizer, decode = chat.tokenizer, chat.vocabulary.show
    template = re.sub(r"strftime_now\(.(%[^)]*).\)", lambda call: repr(_date(call[1])), tokenizer.chat_template)

    def apply(so_far, in_parts, **options):
        given = [
            each | {"thinking": each["reasoning_content"]} if "reasoning_content" in each else each for each in so_far
        ]
        given = [
            each | {"content": [{"type": "text", "text": each["content"]}]} if in_parts else each for each in given
        ]
        options |= chat.options.get("template_options", {})
        try:
            return tokenizer.apply_chat_template(
                given, tools=tools, chat_template=template, return_dict=False, **options
            )
        except Exception:
            return []

    in_parts = "Q0z" not in decode(apply([{"role": "user", "content": "Q0z"}], False))
    reference = functools.partial(apply, in_parts=in_parts)
    trained = [at for at, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]
    examples, _ = encode(chat, messages, tools)
    assert len(examples) == len(trained)
    exact, is_as_given = 0, _is_whole_as_given(chat, messages, reference)
    for at, example in zip(trained, examples, strict=True):
        ids, start, shown = example.ids.tolist(), int(example.answer.argmax()), marked(chat, example)
        own, asked = tags(messages[at]), {tag for tag in tags(messages[:at]) if tag[0] != "T"}
        assert example.answer[start:].all() and tags(decode(ids[start:])) == own, shown
        assert asked <= tags(decode(ids[:start])) and not own & tags(decode(ids[:start])), shown
        assert ids[-1] in chat.stop_ids and chat.stop_ids.isdisjoint(ids[start:-1]), shown
        assert _has_whole_blocks(decode(ids)), shown
        prompt = chat.prompt_ids(Conversation("here", messages[:at], tools, notices=Notices()))
        wanted = reference(messages[: at + 1])
        is_comparable = is_as_given and _is_whole(decode(wanted), messages[: at + 1], tools)
        if is_comparable:
            has_end = len(wanted) >= len(ids) and wanted[len(ids) - 1] in chat.stop_ids
            same = ids if has_end else ids[:-1]
            assert decode(wanted).startswith(decode(same)) and (not has_end or wanted[: len(ids)] == ids), (
                shown,
                decode(wanted),
            )
            exact += 1
        before, first, asking = decode(ids[:start]), decode(ids[: start + 1]), decode(prompt)
        if decode(ids).startswith(asking):  # the first supervised token is the first that goes beyond the prompt
            assert asking.startswith(before) and not asking.startswith(first), (shown, asking)
        elif is_comparable:  # which the template itself must be the cause of
            opened = reference(messages[:at], add_generation_prompt=True)
            assert not opened or not decode(wanted).startswith(decode(opened)), (shown, asking)
    _compare_causal(chat, messages, tools, examples)
    return exact


def _compare_causal(chat, messages, tools, apart):
    """A causal model's examples are the same ones, each laid over any that it begins with."""
    merged, _ = encode(chat, messages, tools, is_causal=True)
    assert sum(each.answer.sum() for each in merged) == sum(each.answer.sum() for each in apart)
    for example in apart:
        starts = [each.cut(len(example)) for each in merged]
        assert any(each.ids.tolist() == example.ids.tolist() and each.answer[example.answer].all() for each in starts)


def _date(form):
    return datetime.date(2025, 1, 1).strftime(form)


def _has_whole_blocks(text):
    are_paired = re.fullmatch(r"(<think></think>)*", "".join(re.findall("</?think>", text)))
    return are_paired and not re.search(r"</think>\s*<think>", text)


def _is_whole(text, messages, tools):
    needed = {tag for tag in tags(messages) if tag[0] != "T"} | tags(messages[-1])
    return needed <= tags(text) and _has_whole_blocks(text) and (not tools or "Looks it up" in text)


def _is_whole_as_given(chat, messages, reference):
    """Whether the template has a place for the conversation's calls and reasoning. If not, we write them as text."""
    question = {"role": "user", "content": "Q0z"}
    for at, message in enumerate(messages):
        chats = [[question, message]] if "reasoning_content" in message else []
        if calls := message.get("tool_calls"):
            results = messages[at + 1 : at + 1 + len(calls)]
            chats.append([question, {"role": "assistant", "content": "", "tool_calls": calls}, *results])
        if any(tags(each) - tags(chat.vocabulary.show(reference(each))) for each in chats):
            return False
    return True
