"""The shapes of the bodies of requests for chats and completions."""

from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

Json = dict[str, Any]
MOST_ANSWERS = 128  # to one request
MOST_ALTERNATIVES = 20  # for each token's logprobs
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # an error for each of a million items would take gigabytes


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class Annotatable(Strict):
    """Clients keep their own notes in these, such as ids and times, which cannot change an answer."""

    model_config = pydantic.ConfigDict(extra="ignore")


class ImageUrl(Annotatable):
    url: str
    detail: Literal["auto", "high"] | None = None  # the processor's settings decide


class Part(Annotatable):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_content(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"it has no {self.type}. Add that")
        if self.text and self.image_url:
            raise ValueError("it has both a text and an image. Give each a part of its own")
        return self


class CalledFunction(Annotatable):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Annotatable):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Annotatable):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[Part] | None, BeforeValidator(_as_parts)] = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = Field(default=None, max_length=128)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_other_content(cls, given: Any) -> Any:
        for name in ("function_call", "audio", "images"):
            if isinstance(given, dict) and given.get(name):
                raise ValueError(f"its {name} is not supported. Leave that out")
        return given


class Function(Strict):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(default=False, exclude=True)


class Tool(Strict):
    type: Literal["function"]
    function: Function
    cache_control: Any = Field(default=None, exclude=True)


class Named(NamedTuple):
    """The function that must be called."""

    name: str


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False
    continuous_usage_stats: Literal[False] = False


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Body(Strict):
    """What every endpoint takes, besides the decoding options."""

    model: str | None = None
    n: int = Field(default=1, ge=1, le=MOST_ANSWERS)
    best_of: int | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_new_tokens: int | None = Field(default=None, ge=1)
    ignore_eos: bool = False
    seed: int | None = None
    stop: Annotated[Items[Annotated[str, Field(max_length=256)]] | None, BeforeValidator(_as_list)] = Field(
        default=None, max_length=16
    )
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def alternatives(self) -> int | None:
        """How many to give with each token's log-probability. None if none is asked for."""
        return None


class ChatBody(Body):
    messages: Items[Message] = Field(min_length=1, max_length=4096)
    tools: Items[Tool] = Field(default=[], max_length=128)
    tool_choice: str | Named = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default={}, max_length=64)
    reasoning_effort: Literal["none"] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MOST_ALTERNATIVES)

    @pydantic.field_validator("tool_choice", mode="plain")
    @classmethod
    def _as_choice(cls, given: Any) -> Any:
        match given:
            case "auto" | "none" | "required":
                return given
            case {"type": "function", "function": {"name": str(name)}}:
                return Named(name)
        raise ValueError("give 'auto', 'none', 'required', or a function by its name")

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class TextBody(Body):
    prompt: list[str | list[int]] = Field(min_length=1, max_length=MOST_ANSWERS)
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MOST_ALTERNATIVES)

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
        prompts = [prompt] if is_one else prompt
        if not isinstance(prompts, list) or not all(map(_is_prompt, prompts)):
            raise ValueError("give a text, a list of token ids, or a list of either")
        return prompts

    @pydantic.field_validator("logprobs", mode="before")
    @classmethod
    def _without_false(cls, given: Any) -> Any:
        return None if given is False else given

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(each) is int for each in value))
