import pytest


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to a file in `tmp_path`, and returns its path."""

    def write_content(content, file_name="log.csv"):
        if isinstance(content, str):
            content = content.encode()
        path = tmp_path / file_name
        path.write_bytes(content)
        return path

    return write_content
