"""The page, served on loopback: through Gradio's client, and in Chromium."""

import configparser
import io
import runpy
import shutil
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from qavit_hf.cli import main
from qavit_hf.explain import explain_answers
from qavit_hf.page import MAX_UPLOAD_BYTES, build_page, serve
from tests import tiny

gradio = pytest.importorskip("gradio")
gradio_client = pytest.importorskip("gradio_client")

ROOT = Path(__file__).parents[2]
MARKUP = '<img src="x" id="planted"> **what** colour?'


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def parts():
    return tiny.tiny_model(max_question_tokens=64)


@pytest.fixture(scope="module")
def address(parts, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(tmp_path_factory.mktemp("uploads")))
        page = build_page(*parts, max_new_tokens=3)
        yield serve(page, port=free_port())
        page.close()


@pytest.fixture(scope="module")
def ask(address, tmp_path_factory):
    folder = tmp_path_factory.mktemp("downloads")
    client = gradio_client.Client(address, verbose=False, analytics_enabled=False, download_files=folder, token=False)
    yield lambda file, question: client.predict(file and gradio_client.handle_file(file), question, api_name="/ask")
    client.close()


@pytest.fixture
def photo(tmp_path):
    """Stored on its side, and partly transparent."""
    picture, exif = tiny.picture().convert("RGBA"), Image.Exif()
    picture.paste((0, 0, 0, 0), (0, 0, 20, 15))
    exif[274] = 6
    picture.save(tmp_path / "photo.png", exif=exif)
    return tmp_path / "photo.png"


def test_the_page_shows_the_question_on_and_off(parts, ask, photo):
    note, *shown, _ = ask(photo, "what colour?")
    explanation = explain_answers(*parts, photo, "what colour?", max_new_tokens=3)
    (on,) = explanation.answers
    assert not note["visible"]
    for maps, (answer, score, file) in ((on, shown[:3]), (on.question_off, shown[3:])):
        assert (answer, score) == (maps.answer, f"{maps.score:.3g}")
        with Image.open(file) as heat_map:
            np.testing.assert_array_equal(heat_map, explanation.overlay(maps.grad_cam["last"]))


def test_a_phone_photo_in_heic_is_read(ask, tmp_path):
    pillow_heif.from_pillow(tiny.picture()).save(tmp_path / "photo.heic")
    note, _, score, *_ = ask(tmp_path / "photo.heic", "what?")
    assert not note["visible"] and 0 < float(score) <= 1


def test_a_busy_port_is_an_error(parts, address):
    with pytest.raises(OSError, match="port"):
        serve(build_page(*parts), port=urlsplit(address).port)


def test_mistakes_get_a_note_and_clear_the_results(ask, photo, tmp_path):
    (tmp_path / "text.png").write_text("not a picture")
    Image.new("1", (9000, 9000)).save(tmp_path / "vast.png")
    for file, question, message in [
        (None, "what?", "Add an image first"),
        (photo, " ", "question is empty"),
        (photo, "what " * 100, "max_question_tokens"),
        (tmp_path / "text.png", "what?", "Cannot read"),
        (tmp_path / "vast.png", "what?", "64,000,000"),
    ]:
        note, *results = ask(file, question)
        assert note["visible"] and message in note["value"] and "uploads" not in note["value"]
        assert not any(results)


def test_a_large_upload_is_refused(address):
    import httpx

    files = {"files": ("large.png", io.BytesIO(bytes(MAX_UPLOAD_BYTES + 1)))}
    assert httpx.post(f"{address}gradio_api/upload", files=files, trust_env=False).status_code == 413


@pytest.fixture
def launches(monkeypatch, parts, tmp_path):
    """Records how a page would be served. The model is saved as `model`."""
    calls = []
    monkeypatch.chdir(tmp_path)
    for part in parts:
        part.save_pretrained("model")
    monkeypatch.setattr(gradio.Blocks, "launch", lambda *page, **how: calls.append((*page, how)) or (0, "address", 0))
    return calls


def test_the_command_keeps_to_this_machine_whatever_the_environment_says(launches, monkeypatch, capsys):
    for name, value in {"SERVER_NAME": "0.0.0.0", "SHARE": "True", "ANALYTICS_ENABLED": "True"}.items():
        monkeypatch.setenv(f"GRADIO_{name}", value)
    assert main(["demo", "--model", "model", "--port", "7999"]) == 0
    ((page, how),) = launches
    assert (how["server_name"], how["server_port"], how["share"]) == ("127.0.0.1", 7999, False)
    assert not page.analytics_enabled
    assert capsys.readouterr().out == "address\n"


@pytest.mark.parametrize(("space", "host"), [("", "127.0.0.1"), ("owner/name", "0.0.0.0")])
def test_the_space_listens_widely_only_in_a_space(launches, monkeypatch, space, host):
    monkeypatch.setenv("QAVIT_MODEL", "model")
    monkeypatch.setenv("SPACE_ID", space)
    runpy.run_path(str(ROOT / "examples/space/app.py"), run_name="__main__")
    assert launches[0][1]["server_name"] == host


def test_missing_gradio_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert main(["demo", "--model", "./missing"]) == 1
    assert 'pip install ".[page]"' in capsys.readouterr().err


@pytest.mark.browser
def test_in_a_browser(parts, address, photo):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    (expected,) = explain_answers(*parts, photo, MARKUP, max_new_tokens=3).answers
    playwright.expect.set_options(timeout=120_000)
    hosts = set()
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        tab = browser.new_page()
        tab.set_default_timeout(120_000)
        tab.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        tab.goto(address)
        tab.get_by_role("button", name="Ask").click()
        playwright.expect(tab.get_by_label("Note")).to_have_value("Add an image first.")

        tab.locator("input[type=file]").set_input_files(photo)
        tab.locator("img[src*='photo.png']").wait_for()
        tab.get_by_placeholder("What does the sign say?").fill(MARKUP)
        tab.get_by_role("button", name="Ask").click()
        for state, maps in (("on", expected), ("off", expected.question_off)):
            playwright.expect(tab.get_by_label(f"Score, {state}")).to_have_value(f"{maps.score:.3g}")
            playwright.expect(tab.get_by_label(f"Answer, question {state}")).to_have_value(maps.answer)
        playwright.expect(tab.locator("img[src$='image.png']")).to_have_count(3)
        playwright.expect(tab.locator("img[src$='image.png']").first).to_have_js_property("naturalHeight", 512)
        playwright.expect(tab.get_by_label("Note")).to_be_hidden()
        assert tab.locator("#planted").count() == 0
        browser.close()
    assert hosts - {None} == {"127.0.0.1"}


def test_the_space_asks_for_what_the_package_needs():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    listed = (ROOT / "examples/space/requirements.txt").read_text().splitlines()
    assert [line for line in listed if not line.startswith("#")] == setup["options"]["install_requires"].split()
