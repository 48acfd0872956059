"""Errors in OpenAI's shape."""

import reprlib
import traceback
from collections.abc import Mapping
from typing import Any

from lora_kit import LoraKitError
from lora_kit.commands import log

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Its message goes to the client, so it holds nothing of this machine."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def server_error(cause: Exception) -> ApiError:
    """The cause goes only to the log: an exception's text can name files."""
    told = str(cause) if isinstance(cause, LoraKitError) else "".join(traceback.format_exception(cause)).rstrip()
    log.error(f"A request failed: {told}")
    return ApiError("The server failed on this request. Its log has the cause.", status=500)


def brief(value: object) -> str:
    """A client's value, short enough to quote."""
    short = reprlib.Repr()
    short.maxstring = 80
    return short.repr(value)
