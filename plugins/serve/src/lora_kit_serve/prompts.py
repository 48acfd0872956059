"""From a request's body to token ids, within the server's limit on length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lora_kit import LoraKitError, Model
from lora_kit.scores import CallReader, find_call_format
from lora_kit_serve.bodies import Body, ChatBody, TextBody
from lora_kit_serve.errors import ApiError
from lora_kit_serve.settings import USUAL_MAX_LENGTH

_TOO_LONG = "context_length_exceeded"
_SWITCH = "enable_thinking"  # of the templates that have one for reasoning
_USUAL_GAP = 16  # OpenAI's max_tokens for a completion
# Core speaks to someone with a data file and a command line. A client has neither.
_ADVICE = {
    "chat_template": " Change the messages or the tools.",
    "runaway_template": " Shorten the chat, or have the server started with another template.",
}


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    room: int  # for the answer
    length: int | None  # the most tokens in the answer, if the request sets that
    is_turn: bool  # whether the answer is a turn of its own, and not more of a text
    opens_reasoning: bool = False
    suffix: list[int] | None = None
    echo: str = ""
    images: Sequence[object] = ()  # which are forgotten with the request

    @property
    def tokens(self) -> int:
        return len(self.ids) + len(self.suffix or ())


class Prompter:
    """It reads only the tokenizer and the template, so it can work beside the engine's thread."""

    def __init__(self, model: Model, max_length: int | None, system: str | None) -> None:
        if max_length and model.max_length and max_length > model.max_length:
            raise LoraKitError(f"--max-length is over the model's limit of {model.max_length:,}. Lower it.")
        self._model, self._system, self.takes_images = model, system, bool(model.chat.attachments)
        self.max_length = max_length or min(model.max_length or USUAL_MAX_LENGTH, USUAL_MAX_LENGTH)
        self.call_format, self.reasoning_tags = find_call_format(model), model.chat.reasoning_tags
        model.chat.encode_text("a")  # its first call sets up the tokenizer, which no other thread may be using then

    def chat(self, body: ChatBody) -> Prompt:
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        if self._system and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": self._system})
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools if body.tool_choice != "none"]
        if tools and not self.call_format:
            message = "This model's chat template writes tool calls in a form that the server cannot read."
            raise ApiError(f"{message} Leave out tools.", "tools", code="unsupported_parameter")
        chat, options = self._model.chat, body.chat_template_kwargs
        if body.reasoning_effort and chat.template == "auto" and _SWITCH in str(self._model.tokenizer.chat_template):
            options = {_SWITCH: False} | options
        start = _text_to_continue(messages) if body.continue_final_message else ""
        images: list[object] = []
        ids = self._encode(
            "messages", chat.encode, messages, tools, template_options=options, start=start, guest=images
        )
        room = self._room(len(ids), body.max_new_tokens, "messages")
        return Prompt(ids, room, _length(body, room), not start, chat.ends_in_reasoning(ids), images=images)

    def text(self, body: TextBody, index: int) -> Prompt:
        model, given, suffix, length = self._model, body.prompt[index], None, body.max_new_tokens
        if body.suffix:
            if model.mask_id is None or model.pattern != "full":
                message = "suffix needs a masked-diffusion model with full attention, and this one would not see it."
                raise ApiError(f"{message} Leave it out.", "suffix", code="unsupported_parameter")
            self._encode("suffix", model.chat.encode_text, body.suffix)  # refuses a long one without reading it all
            suffix, length = model.chat.vocabulary.encode_text(body.suffix), length or body.max_tokens or _USUAL_GAP
        ids = self._encode("prompt", model.chat.encode_text, given) if isinstance(given, str) else given
        room = self._room(len(ids) + len(suffix or ()), length, "prompt")
        if not ids and not suffix:
            raise ApiError("prompt is empty. Give some text to continue.", "prompt")
        if not all(0 <= token < model.vocabulary_size for token in ids):
            raise ApiError(f"prompt's token ids must lie in 0 to {model.vocabulary_size - 1}.", "prompt")
        echo = "" if not body.echo else given if isinstance(given, str) else model.tokenizer.decode(ids)
        return Prompt(ids, room, length or _length(body, room), is_turn=False, suffix=suffix, echo=echo)

    def call_reader(self, body: ChatBody) -> CallReader | None:
        if not (body.tools and body.tool_choice != "none" and self.call_format):
            return None
        schemas = {tool.function.name: tool.function.parameters for tool in body.tools}
        return CallReader(self.call_format, schemas, only_one=not body.parallel_tool_calls)

    def _encode(self, field: str, encode: Callable[..., list[int]], *given: Any, **options: Any) -> list[int]:
        try:
            return encode(*given, max_length=self.max_length, **options)
        except LoraKitError as error:
            raise _refusal(error, field) from None

    def _room(self, tokens: int, length: int | None, field: str) -> int:
        """For an answer. An encoder's input takes none of it."""
        room = self.max_length - (0 if self._model.chat.has_encoder else tokens)
        if tokens >= self.max_length or room < (length or 1):
            asked = f" and the answer is to have {length:,}" if length else ""
            raise ApiError(
                f"The prompt has {tokens:,} tokens{asked}, and this server's maximum context length is "
                f"{self.max_length:,}. Shorten the prompt{', or ask for less' * bool(length)}.",
                field,
                code=_TOO_LONG,
            )
        return room


def _length(body: Body, room: int) -> int | None:
    """max_tokens is a ceiling, which need not fit."""
    return body.max_new_tokens or (body.max_tokens and min(body.max_tokens, room))


def _text_to_continue(messages: list[dict[str, Any]]) -> str:
    """It takes the last one out."""
    message = messages.pop()
    if (
        not messages
        or message["role"] != "assistant"
        or message.keys() & {"tool_calls", "reasoning_content", "reasoning"}
        or any(part["type"] != "text" for part in message.get("content", ()))
    ):
        problem = "continue_final_message needs a chat that ends in a text from the assistant. Add one."
        raise ApiError(problem, "continue_final_message")
    return "".join(part["text"] for part in message.get("content", ()))


def _refusal(error: LoraKitError, field: str) -> ApiError:
    """Core's refusal of a prompt, under the request's field that it is about."""
    reason = (error.reason or str(error)) + _ADVICE.get(error.code or "", "")
    if not error.option:
        return ApiError(f"{field}: {reason}", field, code=error.code if error.code == _TOO_LONG else None)
    path = error.option.replace("template_options", "chat_template_kwargs")  # such as messages[2].content
    return ApiError(f"{path} {reason}", path.replace("[", ".").partition(".")[0])
