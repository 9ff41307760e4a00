"""Loading with `trust_remote_code=True`, in processes that have not imported the package."""

import json
import subprocess
import sys

import pytest
import torch
import transformers as hf
from transformers.dynamic_module_utils import get_imports

from qavit_hf import QAViTVisionModel
from tests import tiny

# Only the first load in a process goes through the shim, so each route gets a fork of its own.
SCRIPT = """
import json, multiprocessing, sys, traceback
import torch
from transformers import AutoModel, AutoProcessor, ImageTextToTextPipeline, LlavaForConditionalGeneration, pipeline

folder, trust = sys.argv[1], {"trust_remote_code": True}

def answer(task, name):
    return pipeline(task, model=name, **trust)(f"{folder}/a.png", "what is red?", max_new_tokens=3, brief=True)[0]

def model():
    AutoModel.from_pretrained("me/full", **trust).save_pretrained(f"{folder}/again")

def processor():
    AutoProcessor.from_pretrained("me/small", **trust).save_pretrained(f"{folder}/processor")

def tower():
    AutoModel.from_pretrained(f"{folder}/tower", **trust).save_pretrained(f"{folder}/tower-again")

def uninstalled():
    sys.modules["qavit_hf"] = None
    try:
        AutoModel.from_pretrained("me/full", **trust)
    except ImportError as error:
        return str(error)

routes = {
    "vqa": lambda: answer("visual-question-answering", "me/small")["answer"],
    "chat": lambda: answer("image-text-to-text", f"{folder}/full")["generated_text"],
    **{route.__name__: route for route in (model, processor, tower, uninstalled)},
}

def run(name):
    assert "qavit_hf" not in sys.modules
    return routes[name]()

with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(json.dumps(dict(zip(routes, pool.map(run, routes, chunksize=1)))))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_every_route_works_without_an_import(hub, pair, tmp_path):
    model, processor = pair
    model.push_to_hub("me/full")
    model.push_to_hub("me/small", trained_only=True)
    model.save_pretrained(tmp_path / "full")
    QAViTVisionModel.from_model(model).save_pretrained(tmp_path / "tower")
    tiny.picture().save(image := tmp_path / "a.png")
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)

    expected = hf.pipeline("vqa", model=model, processor=processor)(image, "what is red?", max_new_tokens=3)
    assert found["vqa"] == found["chat"] == expected[0]["answer"]
    assert "`pip install .` in your clone" in found["uninstalled"]
    assert "pip install qavit" not in found["uninstalled"] + done.stderr
    for copy, original, config in (
        ("again", "full", "config.json"),
        ("tower-again", "tower", "config.json"),
        ("processor", "full", "processor_config.json"),
    ):
        assert [path.name for path in (tmp_path / copy).glob("*.py")] == ["modeling_qavit.py"]
        maps = [json.loads((tmp_path / folder / config).read_text())["auto_map"] for folder in (copy, original)]
        assert maps[0] == maps[1]
    tiny.assert_same(
        hf.AutoModel.from_pretrained(tmp_path / "again", dtype=torch.float32).state_dict(), model.state_dict()
    )


def saved_texts(folder):
    tiny.tiny_model("llava")[0].save_pretrained(folder)
    assert get_imports(folder / "modeling_qavit.py") == []
    return [(folder / name).read_text() for name in ("modeling_qavit.py", "README.md")]


def test_one_setting_says_where_to_install_from(tmp_path, monkeypatch):
    monkeypatch.setenv("QAVIT_INSTALL_SOURCE", source := "git+https://example.org/qavit-hf.git@v1")
    assert all(f"pip install {source}" in text for text in saved_texts(tmp_path))


@pytest.mark.parametrize("source", ["qavit-hf==0.1", "/home/me/clone", "git+https://SECRET@example.org/qavit-hf"])
def test_a_bare_name_a_path_or_a_credential_is_no_install_source(source, tmp_path, monkeypatch):
    monkeypatch.setenv("QAVIT_INSTALL_SOURCE", source)
    with pytest.warns(UserWarning, match="install source is ignored"):
        assert not any(source in text for text in saved_texts(tmp_path))
