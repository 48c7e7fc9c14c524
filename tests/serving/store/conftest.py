from contextlib import ExitStack, closing

import pytest

from longplay.serving.store.database import Database


@pytest.fixture
def open_database():
    """A function that opens or creates the store at a URL. Each store is closed after the test."""
    with ExitStack() as stack:

        def open_database(database_url):
            return stack.enter_context(closing(Database(database_url, create=True)))

        yield open_database
