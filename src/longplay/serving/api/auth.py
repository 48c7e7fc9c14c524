"""The API key and same-origin checks, which precede every route."""

import hmac
import ipaddress
import os
from functools import lru_cache
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from longplay.errors import InputError

APP_KEY_VARIABLE = "LONGPLAY_KEY"
ADMIN_KEY_VARIABLE = "LONGPLAY_ADMIN_KEY"
MIN_KEY_LENGTH = 16  # characters
PUBLIC_PATHS = {"/", "/dashboard.js", "/health", "/docs", "/openapi.json"}  # they return no user data
APP_KEY_PATHS = {"/recommend", "/rank", "/feedback"}


class AuthError(NamedTuple):
    """The HTTP status code and message with which a request is rejected."""

    status_code: int
    reason: str


def is_loopback(host: str) -> bool:
    """Returns whether `host` is a loopback IP address or `localhost`."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@lru_cache(64)
def _is_loopback_host_header(host_header: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header.decode()}").hostname or "")
    except ValueError:
        return False


def _is_cross_origin(path: str, headers: dict[bytes, bytes]) -> bool:
    """Returns whether a browser sent the request for a page of another origin. A link to a public path is allowed."""
    origin = headers.get(b"origin")
    if origin is not None and origin.partition(b"://")[2] != headers.get(b"host", b""):
        return True
    return headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin") and path not in PUBLIC_PATHS


def _matches_key(token: bytes, key: bytes) -> bool:
    """Compares in constant time. An empty `key` is unset, and matches nothing."""
    return key != b"" and hmac.compare_digest(token, key)


def _read_key(variable_name: str) -> str:
    """Returns the key in the environment variable `variable_name`, which is empty if that is unset."""
    key = os.environ.get(variable_name, "")
    if 0 < len(key) < MIN_KEY_LENGTH:
        raise InputError(
            f"{variable_name} must have at least {MIN_KEY_LENGTH} characters, got {len(key)}. "
            "Try `openssl rand -hex 16`."
        )
    return key


class AuthMiddleware(NamedTuple):
    """A server's API keys. An empty key is unset, and with both unset only loopback host names are served.

    Attributes:
        app_key: Allows `APP_KEY_PATHS`.
        admin_key: Allows every route.
    """

    app_key: bytes
    admin_key: bytes

    @classmethod
    def from_environment(cls, host: str) -> Self:
        """Reads and validates the keys of a server that listens on `host`.

        They come from the environment, since any user of the machine can read a command line.
        """
        app_key = _read_key(APP_KEY_VARIABLE)
        admin_key = _read_key(ADMIN_KEY_VARIABLE)
        if not (app_key or admin_key or is_loopback(host)):
            raise InputError(
                f"With --host {host}, other machines can reach the server, so it needs a key. "
                f"Set {APP_KEY_VARIABLE} and {ADMIN_KEY_VARIABLE}."
            )
        if app_key and app_key == admin_key:
            raise InputError(f"{APP_KEY_VARIABLE} and {ADMIN_KEY_VARIABLE} must differ. Try `openssl rand -hex 16`.")
        return cls(app_key.encode(), admin_key.encode())

    def find_auth_error(self, path: str, headers: dict[bytes, bytes]) -> AuthError | None:
        """Returns why a request for `path` with `headers`, whose names are lower case, is rejected, or else None."""
        if _is_cross_origin(path, headers):
            return AuthError(403, "Cross-origin requests are not allowed. Call this server from your own back end.")

        if not (self.app_key or self.admin_key):
            # By DNS rebinding, a page can point its host name at this machine and so pass the same-origin check.
            if _is_loopback_host_header(headers.get(b"host", b"")):
                return None
            return AuthError(
                403, f"Without {APP_KEY_VARIABLE}, the Host header must be localhost or a loopback address."
            )

        if path in PUBLIC_PATHS:
            return None
        token = headers.get(b"authorization", b"").partition(b" ")[2]
        has_app_key = _matches_key(token, self.app_key)
        has_admin_key = _matches_key(token, self.admin_key)
        if has_admin_key or (has_app_key and path in APP_KEY_PATHS):
            return None
        if has_app_key:
            return AuthError(403, f"This route needs {ADMIN_KEY_VARIABLE}.")
        return AuthError(401, "Send the header Authorization: Bearer KEY.")
