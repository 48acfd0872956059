"""A request to /v1/responses, as the chat that it stands for. Nothing is stored, so each has its whole conversation."""

from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from lora_kit_serve.bodies import Annotatable, Items, Json, Strict
from lora_kit_serve.errors import ApiError, brief, explained

_STORED = ("previous_response_id", "conversation", "prompt", "background")
NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}  # for errors
NAMES |= {".json_schema": "", ".function": ""}


class _Part(Annotatable):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "input_image"]
    text: str | None = None
    image_url: str | None = None
    detail: str | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_content(self) -> Self:
        if getattr(self, name := "image_url" if self.type == "input_image" else "text") is None:
            raise ValueError(f"it has no {name}. Add that")
        if self.text and self.image_url:
            raise ValueError("it has both a text and an image. Give each a part of its own")
        return self

    def as_chat(self) -> Json:
        if self.type == "input_image":
            return {"type": "image_url", "image_url": {"url": self.image_url, "detail": self.detail}}
        return {"type": "text", "text": self.text}


class _Item(Annotatable):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Items[_Part] = Field(default=[])
    output: Items[_Part] = Field(default=[])
    call_id: str | None = None
    name: str = ""
    arguments: str = "{}"

    @pydantic.field_validator("content", "output", mode="before")
    @classmethod
    def _as_parts(cls, given: Any) -> Any:
        return [{"type": "input_text", "text": given}] if isinstance(given, str) else given


class _Tool(Strict):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class _Text(Strict):
    format: Json = Field(default={"type": "text"})
    verbosity: Literal["medium"] = "medium"


class _Reasoning(Strict):
    effort: Literal["none"] | None = None
    summary: str | None = None  # the reasoning itself is given


class _Body(Strict):
    """Its other fields are a chat's."""

    model_config = pydantic.ConfigDict(extra="allow")

    input: Items[_Item] = Field(min_length=1)
    instructions: str | None = None
    tools: Items[_Tool] = Field(default=[])
    tool_choice: Any = "auto"
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: int | None = Field(default=None, ge=1)
    include: Items[Literal["reasoning.encrypted_content", "message.output_text.logprobs"]] = Field(default=[])
    top_logprobs: int = 0
    truncation: Literal["disabled", "auto"] = "disabled"  # nothing is ever cut: what is too long is refused
    max_tool_calls: int | None = None  # of built-in tools, which there are none of
    n: Literal[1] = 1

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given


def as_chat(given: Json) -> Json:
    for name in (name for name in _STORED if given.pop(name, None)):
        message = f"{name} is not supported, since this server stores nothing. Send the whole conversation as input."
        raise ApiError(message, name, code="unsupported_parameter")
    try:
        body = _Body.model_validate(given)
    except pydantic.ValidationError as error:
        raise explained(error) from None
    wanted, choice = dict(body.text.format), body.tool_choice
    if isinstance(choice, dict) and "name" in choice:
        choice = {"type": choice.get("type"), "function": {"name": choice["name"]}}
    chat = {
        "messages": [{"role": "system", "content": body.instructions}] * bool(body.instructions)
        + _messages(body.input),
        "tools": [{"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in body.tools],
        "tool_choice": choice,
        "response_format": {"type": wanted.pop("type", None), "json_schema": wanted or None},
        "reasoning_effort": body.reasoning.effort,
        "max_tokens": body.max_output_tokens,
        "logprobs": any(each.endswith("logprobs") for each in body.include) or bool(body.top_logprobs),
        "top_logprobs": body.top_logprobs,
    }
    for name in chat.keys() & (extra := body.model_extra or {}):
        raise ApiError(
            f"This endpoint has no field {brief(name)}. Use {NAMES.get(name, 'another')}.",
            name,
            code="unknown_parameter",
        )
    return extra | {name: value for name, value in chat.items() if value is not None}


def _messages(items: list[_Item]) -> list[Json]:
    """An assistant's reasoning, text and calls are items in a row, and one message."""
    messages: list[Json] = []
    for index, item in enumerate(items):
        parts = [part.as_chat() for part in (*item.content, *item.output)]
        text, has_images = "".join(part.get("text", "") for part in parts), any("image_url" in part for part in parts)
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": parts if has_images else text})
        elif item.type == "message" and item.role != "assistant":
            if not item.role:
                raise ApiError(f"input[{index}].role is required. Add it.", f"input[{index}].role")
            messages.append({"role": item.role, "content": parts if has_images else text})
        elif has_images:
            raise ApiError(f"input[{index}] is the assistant's, and has an image. Leave that out.", f"input[{index}]")
        elif text or item.type == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            own = messages[-1]
            if item.type == "function_call":
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                own.setdefault("tool_calls", []).append(call)
            else:
                key = "content" if item.type == "message" else "reasoning_content"
                own[key] = own.get(key, "") + text
    return messages
