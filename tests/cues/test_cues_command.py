import json
from pathlib import Path

import datasets
import pytest

from qavit_hf import Example, load_examples, load_image
from qavit_hf.cli import main
from tests.tiny import tiny_model

SIZE = {"size": ["96 px", "72 px"]}


@pytest.fixture
def cues(tmp_path, monkeypatch, size_cue, photo, capsys):
    """Run the command beside photo0.png to photo2.png. Returns the rows written, or the error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    for seed in range(3):
        photo(seed)

    def run(data, *options, text=None, cue="size", out="out/cues.jsonl"):
        if text is not None:
            Path(data).write_text(text)
        status = main(["cues", "--data", data, "--cue", cue, "--out", out, *options])
        printed = capsys.readouterr()
        assert printed.out == ("" if status else f"{out}\n")
        return printed.err if status else [json.loads(line) for line in Path(out).read_text().splitlines()]

    return run


TABLE = "Photo;Question;Answer;Shop\nphoto0.png;Price?;1.50;007\nphoto1.png;Why?;None;\n"


def test_a_table_keeps_its_columns_and_reads_back(cues):
    first = {"Photo": "../photo0.png", "Question": "Price?", "Answer": "1.50", "Shop": "007", "cues": SIZE}
    assert cues("data.csv", text=TABLE)[0] == first
    for before, after in zip(load_examples("data.csv"), load_examples("out/cues.jsonl"), strict=True):
        assert (before.id, before.image, before.answers) == (after.id, after.image, after.answers)
        assert after.cues == {"size": ("96 px", "72 px")}


def test_numbers_and_conversations_are_copied_as_written(cues):
    row = '{"image": "photo0.png", "question": ["a", "b"], "answer": [1.50, "x"], "meta": {"p": 0.10}'
    cues("data.jsonl", text=row + "}\n", out="cues.jsonl")
    assert Path("cues.jsonl").read_text() == f'{row}, "cues": {json.dumps(SIZE)}}}\n'


def test_captions_and_official_files_read_back(cues):
    (row,) = cues("data.csv", text="image,caption,by\nphoto0.png,One,me\nphoto0.png,Two,me\n")
    assert (row["by"], load_examples("out/cues.jsonl")[0].answers) == ("me", ("One", "Two"))
    cues("test_human.json", "--overwrite", text='[{"imgname": "photo1.png", "query": "Q", "label": "A"}]')
    (example,) = load_examples("out/cues.jsonl")
    assert (example.id, example.answers, example.type) == ("human_0", ("A",), "human")


def test_embedded_images_are_saved_beside_the_rows(cues):
    image = {"bytes": Path("photo0.png").read_bytes(), "path": None}
    table = {"image": [image] * 2, "mask": [image] * 2, "question": ["a", "b"], "shop": [7, 8]}
    features = {"image": datasets.Image(), "mask": datasets.Image()}
    data = datasets.Dataset.from_dict(table)
    data.cast(datasets.Features(data.features | features)).to_parquet("data.parquet")
    assert [(row["shop"], "mask" in row) for row in cues("data.parquet")] == [(7, False), (8, False)]
    assert load_image(load_examples("out/cues.jsonl")[1].image) == load_image("photo0.png")
    assert len(list(Path("out/cues_images").iterdir())) == 1


def test_paths_resolve_from_a_linked_folder(cues):
    Path("deep/er").mkdir(parents=True)
    Path("out").symlink_to("deep/er")
    cues("data.csv", text=TABLE)
    assert load_image(load_examples("out/cues.jsonl")[0].image) == load_image("photo0.png")


def test_carried_cues_are_kept_unless_refreshed(cues):
    text = '{"image": "photo0.png", "question": "Q", "ocr_tokens": ["STOP"], "cues": {"size": []}}\n'
    assert cues("data.jsonl", text=text)[0]["cues"] == {"ocr": ["STOP"], "size": []}
    assert cues("data.jsonl", "--refresh", "--overwrite")[0]["cues"] == {"ocr": ["STOP"]} | SIZE
    assert "would be lost" in cues("own.csv", text="image,question,cues\nphoto0.png,Q,look left\n", out="own.jsonl")


def test_an_interrupted_run_resumes(cues, size_cue, photo, monkeypatch):
    text = "image,question\n" + "".join(f"{photo(seed)},Q\n" for seed in range(20))
    analyse = size_cue.analyse

    def interrupted(self, images):
        if self.batches:
            raise KeyboardInterrupt
        return analyse(self, images)

    monkeypatch.setattr(size_cue, "analyse", interrupted)
    cues("data.csv", text=text)
    assert not list(Path("out").iterdir())
    Path(f"out/.cues.jsonl.{'0' * 32}.partial").write_text("left by kill -9")
    monkeypatch.setattr(size_cue, "analyse", analyse)
    assert len(cues("data.csv")) == 20
    assert size_cue.batches == [16, 4]
    assert [path.name for path in Path("out").iterdir()] == ["cues.jsonl"]


def test_nothing_is_overwritten_by_accident(cues):
    rows = cues("data.csv", text=TABLE)
    assert cues("data.csv") == rows
    assert "--overwrite" in cues("data.csv", "--set", "size.unit=dots")
    Path("link.jsonl").symlink_to("out/cues.jsonl")
    for data in ("link.jsonl", "name=out/cues.jsonl", "out"):
        assert "is an input" in cues(data, "--overwrite")
    Path("notes.jsonl").write_text("mine")
    assert "already there" in cues("data.csv", out="notes.jsonl")
    assert "JSON Lines" in cues("data.csv", out="data.csv")
    assert (cues("data.csv"), Path("notes.jsonl").read_text()) == (rows, "mine")


def test_an_index_is_saved_reused_and_grown(cues, settings):
    tiny = [f"--set=reference.{name}={value}" for name, value in settings["reference"].items()]

    def references(*options):
        rows = cues("data.csv", "--overwrite", *tiny, *options, text=TABLE, cue="reference")
        return rows if isinstance(rows, str) else [row["cues"]["reference"] for row in rows]

    assert "--reference-data" in references()
    Path("train.csv").write_text("image,question,answer\nphoto0.png,Who?,me\n")
    assert references("--reference-data", "train.csv", "--index", "index") == [[], ["Who? me"]]
    assert "holds other rows" in cues(
        "data.csv", *tiny, "--index", "index", "--reference-data", "data.csv", text=TABLE, cue="reference"
    )
    assert references("--index", "index") == [[], ["Who? me"]]
    assert references("--index", "index", "--reference-data", "data.csv") == [["Why? None"], ["Who? me", "Price? 1.50"]]


def test_the_index_of_a_saved_model_is_found(cues, settings):
    model, processor = tiny_model("llava", cues=["reference"], cue_settings=settings)
    processor.cue_extractor.build_index([Example(0, "photo0.png", "Who?", ("me",))])
    model.save_pretrained("model")
    rows = cues("data.csv", "--index", "model", text=TABLE, cue="reference")
    assert [row["cues"]["reference"] for row in rows] == [[], ["Who? me"]]


def test_a_broken_image_is_named_and_can_be_left_out(cues):
    Path("photo1.png").write_text("<html>")
    assert "photo1.png" in cues("data.csv", text=TABLE)
    assert len(cues("data.csv", "--check-images", "decode", "--skip-bad-rows")) == 1
