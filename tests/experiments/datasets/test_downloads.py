"""Downloading public datasets from a local mirror."""

import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from longplay.errors import InputError
from longplay.experiments.datasets import downloads
from longplay.logs.reader import read_log


@pytest.fixture
def mirror_url(tmp_path):
    """The URL of an HTTP server for `tmp_path`."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_is_verified_and_atomic(tmp_path, mirror_url, monkeypatch):
    (tmp_path / "ml-1m").mkdir()
    (tmp_path / "ml-1m/ratings.dat").write_text("1::8::5::978300760\n1::9::2::978300761\n")
    archive_name = shutil.make_archive(tmp_path / "ml-1m", "zip", tmp_path, "ml-1m")
    data_directory = tmp_path / "data"
    download_dataset = partial(downloads.download_dataset, data=data_directory, mirror=mirror_url)

    for name, message in (("movielens-1m", "not the file that was expected"), ("coat", "404")):
        with pytest.raises(OSError, match=message):
            download_dataset(name)
    assert not list(data_directory.iterdir())

    checksum = "md5:" + hashlib.md5((tmp_path / archive_name).read_bytes()).hexdigest()
    dataset = downloads.PUBLIC_DATASETS["movielens-1m"]._replace(checksum=checksum)
    monkeypatch.setitem(downloads.PUBLIC_DATASETS, "movielens-1m", dataset)
    assert read_log(download_dataset("movielens-1m")).events.row_count == 2

    for name, message in (("movielens-1m", "already there"), ("mind", "msnews"), ("imdb", "Unknown data set")):
        with pytest.raises(InputError, match=message):
            download_dataset(name)
