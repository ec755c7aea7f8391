"""The real torchvision download, from a server on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from torchvision import datasets

from torchgd.data import load_mnist
from torchgd.data.mnist import EDITIONS, FILES

pytestmark = pytest.mark.usefixtures("no_shared_data")


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        content = self.server.files[self.path[1:]]
        # Only the third file fails, so there is something to clean up.
        fault = self.server.fault if FILES[2] in self.path else None
        if fault == "refused":
            self.send_error(403)
        elif fault != "hung up":
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write({"truncated": content[:-20], "altered": content[::-1]}.get(fault, content))

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def mirror(tmp_path, write_set, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files = {file.name: file.read_bytes() for file in write_set(tmp_path / "mirror").iterdir()}
        server.fault, server.requests = None, 0
        checksums = [(f"{name}.gz", hashlib.md5(server.files[f"{name}.gz"]).hexdigest()) for name in FILES]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for dataset in (datasets.MNIST, datasets.FashionMNIST):
            monkeypatch.setattr(dataset, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
            monkeypatch.setattr(dataset, "resources", checksums)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("dataset", EDITIONS)
def test_later_runs_find_a_download(mirror, cache, arrays, dataset, capsys):
    data = load_mnist(dataset, download=True)
    np.testing.assert_array_equal(data.train[1], arrays[FILES[1]])
    assert [folder.name for folder in cache.iterdir()] == [dataset]
    assert capsys.readouterr().out == ""

    requests = mirror.requests
    assert load_mnist(dataset).source == load_mnist(dataset, download=True).source == cache / dataset
    assert mirror.requests == requests


def test_a_download_goes_to_an_explicit_folder(tmp_path, cache):
    assert load_mnist("mnist", tmp_path / "new", download=True).source == tmp_path / "new" / "mnist"
    assert not cache.exists()


def test_nothing_is_fetched_unasked(mirror):
    assert load_mnist().is_sample
    with pytest.raises(FileNotFoundError):
        load_mnist("fashion-mnist")
    assert mirror.requests == 0


@pytest.mark.parametrize("fault", ["refused", "truncated", "altered", "hung up"])
def test_a_failed_download_leaves_nothing_and_can_be_repeated(mirror, cache, fault):
    mirror.fault = fault
    with pytest.raises(OSError, match="could not download MNIST"):
        load_mnist(download=True)
    assert list(cache.iterdir()) == []
    assert load_mnist().is_sample

    mirror.fault = None
    assert load_mnist(download=True).source == cache / "mnist"


def test_the_class_names_are_torchvisions():
    assert list(EDITIONS["fashion-mnist"].classes) == datasets.FashionMNIST.classes
