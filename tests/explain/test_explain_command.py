import pytest
from PIL import Image

from qavit_hf.cli import main
from qavit_hf.explain import explain_answers
from tests import tiny


@pytest.fixture
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.picture().save("signs.png")
    return "signs.png"


def test_the_command_draws_what_the_function_does(image, capsys):
    model, processor = tiny.tiny_model()
    for part in (model, processor):
        part.save_pretrained("model")
    questions, answers, words = ["what colour?", "how many?"], ["red", "3"], ["colour", "many"]
    options = "--answer red --answer 3 --words colour --words many --panel-size 96 --device cpu"
    assert main(["explain", image, *questions, "--model", "model", "--out", "new/figure.png", *options.split()]) == 0
    assert capsys.readouterr().out == "red\n3\n"
    expected = explain_answers(model, processor, image, questions, answers=answers, words=words).figure(96)
    with Image.open("new/figure.png") as figure:
        assert figure.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out figure.txt", "must be a file ending in .png"),
        ("--out signs.png", "is the image itself"),
        ("--out figure.png --panel-size 3", "from 64 to 2048"),
        ("--out figure.png --font missing.ttf", "Cannot read the font missing.ttf"),
    ],
)
def test_mistakes_are_reported_before_the_model_is_loaded(image, capsys, options, message):
    assert main(["explain", image, "what?", "--model", "./missing", *options.split()]) == 1
    assert message in capsys.readouterr().err
