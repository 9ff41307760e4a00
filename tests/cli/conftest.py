import json

import pytest

from qavit_hf.cli import main
from tests.tiny import picture, tiny_host


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A stock host, the two halves of a ViT+T5, two pictures and questions about them."""
    folder = tmp_path_factory.mktemp("files")
    for part in tiny_host("idefics3"):
        part.save_pretrained(folder / "host")
    model, processor = tiny_host("vit_t5")
    halves = {
        "vision": (model.tower, processor.image_processor),
        "language": (model.language_model, processor.tokenizer),
    }
    for name, parts in halves.items():
        for part in parts:
            part.save_pretrained(folder / name)
    for n in range(2):
        picture(n).save(folder / f"{n}.png")
    rows = [{"image": f"{n % 2}.png", "question": f"what is {n}?", "answer": "red"} for n in range(4)]
    (folder / "signs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "shelves.csv").write_text("Image;Question;Answer\n0.png;how many?;007\n")
    return folder


@pytest.fixture
def qavit(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert code == status, output.err
        return output

    return run
