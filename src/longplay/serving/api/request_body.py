"""Reads and validates a JSON request body from an ASGI connection."""

from pydantic import TypeAdapter
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from longplay.serving.schemas import MAX_BODY_BYTES


class BodyTooLargeError(Exception):
    """The request body is over `MAX_BODY_BYTES`."""


async def read_json_body[BodyT](receive: Receive, adapter: TypeAdapter[BodyT]) -> BodyT:
    """Reads the body from `receive` and validates it with `adapter`, as JSON whatever its Content-Type."""
    body = b""
    has_more_body = True
    while has_more_body:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            raise BodyTooLargeError
        has_more_body = message.get("more_body", False)
    return adapter.validate_json(body)
