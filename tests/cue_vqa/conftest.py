import pytest

from tests.cli.conftest import qavit  # noqa: F401
from tests.tiny_cues import cue_cache  # noqa: F401


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """The folder of the tiny BERT, detector and feature model."""
    return tmp_path_factory.mktemp("parts")
