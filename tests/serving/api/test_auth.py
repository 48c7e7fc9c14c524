"""API keys and same-origin checks."""

import pytest

APP_KEY = "a" * 16
ADMIN_KEY = "b" * 16


@pytest.mark.parametrize(
    ("has_keys", "request_line", "headers", "expected_status"),
    [
        (False, "POST /recommend", {"origin": "http://127.0.0.1"}, 200),
        (False, "POST /feedback", {"origin": "https://elsewhere.example"}, 403),
        (False, "POST /recommend", {"origin": "null"}, 403),
        (False, "GET /users/1/events", {"sec-fetch-site": "cross-site"}, 403),
        (False, "GET /users/1/events", {"host": "rebound.example:8000"}, 403),
        (True, "POST /recommend", {}, 401),
        (True, "POST /recommend", {"authorization": f"Bearer {APP_KEY}", "host": "shop.example"}, 200),
        (True, "DELETE /users/1", {"authorization": f"Bearer {APP_KEY}"}, 403),
        (True, "GET /status", {"authorization": f"Bearer {APP_KEY}"}, 403),
        (True, "DELETE /users/1", {"authorization": f"Bearer {ADMIN_KEY}"}, 200),
        (True, "GET /health", {}, 200),
    ],
)
def test_access_depends_on_key_origin_and_host(serve, has_keys, request_line, headers, expected_status):
    keys = (APP_KEY.encode(), ADMIN_KEY.encode()) if has_keys else (b"", b"")
    worker = serve("popularity", keys)
    method, path = request_line.split()
    response = worker.request(method, path, headers=headers, content="{}")
    assert response.status_code == expected_status
    assert "access-control-allow-origin" not in response.headers
