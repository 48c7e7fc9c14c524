"""JSON responses, and the status code and body of each kind of error."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from pydantic_core import to_json
from sqlalchemy.exc import SQLAlchemyError
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from longplay.errors import InputError
from longplay.serving import telemetry
from longplay.serving.api.batching import OverloadedError
from longplay.serving.api.health import StoreHealth
from longplay.serving.api.request_body import BodyTooLargeError
from longplay.serving.schemas import MAX_BODY_BYTES
from longplay.serving.store.events import EventIdConflictError

MAX_REPORTED_VALIDATION_ERRORS = 10
_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
# The errors for which FastAPI's routes call `build_error_response`.
HANDLED_ERROR_TYPES = (
    ValidationError,
    RequestValidationError,
    InputError,
    BodyTooLargeError,
    OverloadedError,
    SQLAlchemyError,
    ClientDisconnect,
)


def build_json_response(content: Any, status_code: int = 200) -> Response:
    """Returns a response with `content` as its JSON body, and the headers that `status_code` requires."""
    return Response(to_json(content), status_code, _HEADERS_BY_STATUS.get(status_code), "application/json")


def build_error_response(error: Exception, store_health: StoreHealth) -> Response:
    """Returns the response to a request that raised `error`.

    Args:
        error: The exception. Unless it is a client error or an overload, it is logged, so it must be the one that is
            being handled.
        store_health: Records the failure if `error` came from the store.
    """
    if isinstance(error, ValidationError | RequestValidationError):
        problems = []
        for problem in error.errors()[:MAX_REPORTED_VALIDATION_ERRORS]:
            problems.append({"loc": list(problem["loc"]), "msg": problem["msg"], "type": problem["type"]})
        return build_json_response({"detail": problems}, 422)
    if isinstance(error, InputError | ClientDisconnect):
        return build_json_response({"detail": [{"loc": [], "msg": str(error), "type": "value_error"}]}, 422)
    if isinstance(error, EventIdConflictError):
        return build_json_response({"detail": str(error)}, 409)
    if isinstance(error, BodyTooLargeError):
        message = f"The body is over {MAX_BODY_BYTES:,} bytes. Split it into smaller requests."
        return build_json_response({"detail": message}, 413)
    if isinstance(error, OverloadedError):
        return build_json_response({"detail": "The server is overloaded. Retry the request."}, 503)
    if isinstance(error, SQLAlchemyError):
        telemetry.log_failure("the store is unavailable")
        store_health.record_failure()
        message = "The store is unavailable, and the request's data may not have been stored. Retry the request."
        return build_json_response({"detail": message}, 503)
    telemetry.log_failure("a request failed")
    return build_json_response({"detail": "Internal server error. The server's log has the details."}, 500)
