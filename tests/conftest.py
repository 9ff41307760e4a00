import multiprocessing
import os
import sys
from pathlib import Path

import pytest

# Data loader workers and `run_module` fork from one server, which pays for these imports once.
multiprocessing.set_forkserver_preload(["qavit_hf.training.trainer", "tests.tiny"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("ocr") and sys.version_info >= (3, 15):
        pytest.importorskip("onnxruntime", reason="the OCR cue needs onnxruntime, which has no build for Python 3.15")


@pytest.fixture(scope="session")
def test_data():
    """The folder of outside data sets, which are not part of the project."""
    if not os.environ.get("QAVIT_TEST_DATA"):
        pytest.skip("set QAVIT_TEST_DATA to the folder of outside test data")
    return Path(os.environ["QAVIT_TEST_DATA"])
