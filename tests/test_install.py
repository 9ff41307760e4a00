"""The package works away from its checkout. The dependencies are those of the running environment."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import picture, tiny_host

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_installs_and_answers(tmp_path, form):
    if form == "wheel":
        run("-m", "build", "--outdir", tmp_path, ROOT)  # builds the wheel from the source archive
        source = next(tmp_path.glob("*.whl"))
    else:
        source = f"git+{ROOT.as_uri()}"
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-deps", "--target", site, source)
    assert (site / "qavit_hf/py.typed").is_file()
    sources = {path.relative_to(ROOT / "src") for path in (ROOT / "src").rglob("*.py")}
    assert form == "git" or sources == {path.relative_to(site) for path in site.rglob("*.py")}

    for part in tiny_host("idefics3"):
        part.save_pretrained(tmp_path / "host")
    picture().save(tmp_path / "sign.png")
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run("-c", "import _qavit_command, qavit_hf; print(qavit_hf.__file__)", **away).startswith(str(site))
    assert '"score"' in run(site / "bin/qavit", "ask", "sign.png", "what?", "--model", "host", "--json", **away)
