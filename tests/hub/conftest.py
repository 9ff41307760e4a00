import os
import re
import socket
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants

import qavit_hf
from tests import tiny
from tests.hub.stand_in import WRITE_TOKEN, StandIn

HOST = "makers/tiny-llava"


@pytest.fixture(scope="session")
def host_folder(tmp_path_factory):
    return tiny.save_host("llava", tmp_path_factory.mktemp("host"))


@pytest.fixture
def hub(host_folder, tmp_path_factory, monkeypatch):
    """Point the real client at a new stand-in that holds `HOST`, logged in, with an empty cache."""
    server, home = StandIn(), tmp_path_factory.mktemp("hf-home")
    server.add(HOST, host_folder, README="---\nlicense: mit\n---\nA host.")
    # The client reads its environment once, when it is imported.
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    for api in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):
        monkeypatch.setattr(api, "endpoint", server.url)
    for name in [name for name in os.environ if re.match(r"HF_|TRANSFORMERS_|QAVIT_INSTALL|\w+_proxy$", name, re.I)]:
        monkeypatch.delenv(name)
    environment = {"ENDPOINT": server.url, "HOME": str(home), "TOKEN": WRITE_TOKEN, "HUB_DISABLE_TELEMETRY": "1"}
    for name, value in environment.items():
        monkeypatch.setenv(f"HF_{name}", value)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    resolve = socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        assert host == "127.0.0.1", f"A test tried to reach {host}."
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    huggingface_hub.close_session()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


@pytest.fixture
def pair(hub):
    """A model on the stand-in's host, with open gates, and its processor."""
    model, processor = qavit_hf.retrofit(HOST, dtype=torch.float32, prompt="{question} Say:")
    return tiny.open_gates(model), processor
