"""Races between the deletion of a user and the logging of their requests."""

import threading
import time

import pytest
from sqlalchemy import select, text

from longplay.serving.recommend.handler import QueuedRequest
from longplay.serving.schemas import RecommendRequest
from longplay.serving.store.events import delete_stored_users
from longplay.serving.store.tables import hash_user_id, requests_table, users_table


def count_logged_requests(server, user_id):
    query = select(requests_table).where(requests_table.c.key == hash_user_id(user_id))
    with server.database.begin_read() as connection:
        return len(connection.execute(query).all())


def has_request_fields(server, user_id):
    """Returns whether the user's row, which must exist, has any of the fields that a request sets."""
    query = select(users_table.c.returned, users_table.c.enrolled).where(users_table.c.key == hash_user_id(user_id))
    with server.database.begin_read() as connection:
        return any(connection.execute(query).one())


def assert_no_request_is_logged(server, user_id):
    assert count_logged_requests(server, user_id) == 0
    assert not has_request_fields(server, user_id)


def assert_one_request_is_logged(server, user_id):
    assert count_logged_requests(server, user_id) == 1
    assert has_request_fields(server, user_id)


@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_an_in_flight_request_of_a_deleted_user_is_not_logged(serve, monkeypatch):
    server = serve("popularity")
    handler = server.service.recommend_handler
    requests = [QueuedRequest(RecommendRequest(user=user_id), time.time()) for user_id in ("1", "2", "new")]
    build_response = handler._build_response

    def delete_user_then_build_response(snapshot, request, slate):
        user_id = request.queued_request.body.user
        if user_id != "2":
            delete_stored_users(server.database, user_id)
        return build_response(snapshot, request, slate)

    with monkeypatch.context() as patch:
        patch.setattr(handler, "_build_response", delete_user_then_build_response)
        responses = handler.handle_requests(requests)
    assert [len(response["items"]) for response in responses] == [10, 10, 10]
    assert_no_request_is_logged(server, "1")
    assert_one_request_is_logged(server, "2")
    assert_no_request_is_logged(server, "new")

    handler.handle_requests(requests[:1])  # as if it had been in the queue during the deletion
    assert_no_request_is_logged(server, "1")
    server.recommend("1")
    assert_one_request_is_logged(server, "1")


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
def test_a_deletion_waits_for_a_request_that_is_being_logged(serve, monkeypatch):
    server = serve("popularity")
    insert_raw_rows = server.service.database.insert_raw_rows
    deletion_thread = threading.Thread(target=delete_stored_users, args=(server.database, "1"))

    def wait_until_deletion_blocks():
        blocked_lock_query = text("SELECT 1 FROM pg_locks WHERE NOT granted")
        with server.database.begin_read() as connection:
            while deletion_thread.is_alive() and not connection.scalar(blocked_lock_query):
                time.sleep(0.005)

    def insert_then_start_deletion(*arguments):
        row_count = insert_raw_rows(*arguments)
        if deletion_thread.ident is None:
            deletion_thread.start()
            wait_until_deletion_blocks()
        return row_count

    monkeypatch.setattr(server.service.database, "insert_raw_rows", insert_then_start_deletion)
    server.recommend("1")
    deletion_thread.join()
    assert_no_request_is_logged(server, "1")
