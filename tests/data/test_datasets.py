import gzip
import pickle
import zipfile
from types import SimpleNamespace

import datasets
import pytest

from qavit_hf.data import DataError, ExampleStream, load_examples
from qavit_hf.images import image_key, load_image


@pytest.fixture
def make(png):
    def make(colours=("red",), **columns):
        images = [colour and {"bytes": png(colour), "path": "same.png"} for colour in colours]
        return datasets.Dataset.from_dict({"image": images, **columns}).cast_column("image", datasets.Image())

    return make


@pytest.fixture
def hub(monkeypatch):
    """Serve the given splits under any id."""

    def serve(**splits):
        def load(repo, config, split, streaming):
            return splits[split].to_iterable_dataset() if streaming else splits[split]

        builder = SimpleNamespace(name="parquet", config=SimpleNamespace(data_files=splits))
        monkeypatch.setattr(datasets, "load_dataset_builder", lambda repo, config: builder)
        monkeypatch.setattr(datasets, "load_dataset", load)

    return serve


def colour(example):
    return load_image(example.image).getpixel((0, 0))


def test_images_stay_encoded_and_equal_ones_share_a_key(make):
    dataset = make(["red", "blue", "red"], question=list("abc"), answer=list("xyz")).select([2, 1, 0])
    examples = pickle.loads(pickle.dumps(load_examples(dataset.with_format("numpy"))))
    assert [(e.question, colour(e)) for e in examples] == [("c", (255, 0, 0)), ("b", (0, 0, 255)), ("a", (255, 0, 0))]
    keys = [image_key(example.image) for example in examples]
    assert keys[0] == keys[2] != keys[1]


def test_a_damaged_image_is_named_by_its_row():
    dataset = datasets.Dataset.from_dict({"image": [b"<html>"], "question": ["Q"]})
    with pytest.raises(ValueError, match=r"row 0.*HTML"):
        load_image(load_examples(dataset)[0].image)
    with pytest.raises(DataError, match="HTML"):
        load_examples(dataset, check_images="decode")


def test_a_stream_fails_at_the_bad_row(make):
    dataset = make(["red", None, "red"], question=["a", "b", ""], answer=list("xyz"))
    with pytest.raises(DataError, match=r"(?s)row 1: it has no image.*row 2: the question is empty"):
        load_examples(dataset)
    stream = load_examples(dataset.to_iterable_dataset())
    assert isinstance(stream, ExampleStream) and not hasattr(stream, "__len__")
    for _ in range(2):
        rows = iter(stream)
        assert colour(next(rows)) == (255, 0, 0)
        with pytest.raises(DataError, match="row 1"):
            next(rows)


@pytest.mark.parametrize("streaming", [False, True])
def test_class_labels_are_read_as_names(make, streaming):
    dataset = make(question=["Q"], label=[1]).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    (example,) = load_examples(dataset.to_iterable_dataset() if streaming else dataset)
    assert example.answers == ("yes",)


def test_a_transform_is_applied(make):
    dataset = make(query=["Q"]).with_transform(lambda batch: {"image": batch["image"], "question": ["changed"]})
    assert load_examples(dataset)[0].question == "changed"


def test_images_left_in_an_archive_are_read(tmp_path, png):
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        archive.writestr("a.png", png("blue"))
    rows = {"image": [{"bytes": None, "path": f"zip://a.png::{tmp_path}/images.zip"}], "question": ["Q"]}
    dataset = datasets.Dataset.from_dict(rows)
    for data in (dataset, dataset.to_iterable_dataset()):
        assert [colour(example) for example in load_examples(data)] == [(0, 0, 255)]


def test_saved_data_sets(make, tmp_path):
    dataset = make(question=["Q"], answer=["A"])
    dataset.to_parquet(tmp_path / "t.parquet")
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "repo" / "data" / "test-00000-of-00001.parquet")
    for name, split in [("t.parquet", None), ("saved", "test"), ("repo", "test")]:
        (example,) = load_examples(tmp_path / name, split=split)
        assert (example.answers, colour(example)) == (("A",), (255, 0, 0))


QUESTION = {"question": ["Q"]}
LAYOUTS = [
    ("lmms-lab/VQAv2", "vqav2", QUESTION | {"question_id": [7], "answers": [[{"answer": "A"}]]}, (7, "Q", ("A",))),
    ("lmms-lab-encoder/textvqa", "textvqa", QUESTION | {"question_id": [7], "answers": [["", ""]]}, (7, "Q", ())),
    ("lmms-lab/DocVQA:InfographicVQA", "infographicvqa", QUESTION | {"questionId": ["7"], "answers": [None]},
     (7, "Q", ())),
    ("HuggingFaceM4/ChartQA", "chartqa", {"query": ["Q"], "label": [["85"]]}, (0, "Q", ("85",))),
    ("lmms-lab/VizWiz-VQA", "vizwiz", QUESTION | {"question_id": ["VizWiz_val_1"], "answers": [["A"]]},
     ("VizWiz_val_1.jpg", "Q", ("A",))),
    ("lmms-lab/TextCaps", "textcaps", QUESTION | {"image_id": ["007"], "caption_str": [["one", "two"]]},
     ("007", None, ("one", "two"))),
    ("lmms-lab/COCO-Caption", "coco_captions",
     QUESTION | {"question_id": ["COCO_val2014_000000000009.jpg"], "id": [1], "answer": [["one"]]},
     (9, None, ("one",))),
    ("HuggingFaceM4/the_cauldron:vqav2", None, {"texts": [[{"user": "Q", "assistant": "A."}]]}, (0, "Q", ("A.",))),
    ("someone/shelves", None, QUESTION | {"answer": ["A"]}, (0, "Q", ("A",))),
]  # fmt: skip


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("repo", "benchmark", "columns", "expected"), LAYOUTS, ids=[row[0] for row in LAYOUTS])
def test_hub_layouts(hub, make, repo, benchmark, columns, expected, streaming):
    hub(test=make(**columns))
    (example,) = examples = load_examples(repo, streaming=streaming)
    assert (examples.benchmark, examples.hub_id) == (benchmark, repo.partition(":")[0])
    assert (example.id, example.question, example.answers) == expected
    assert colour(example) == (255, 0, 0)


def test_a_list_of_one_image(png):
    features = datasets.Features(images=datasets.List(datasets.Image()), question=datasets.Value("string"))
    dataset = datasets.Dataset.from_dict({"images": [[png("blue")]], "question": ["Q"]}, features)
    assert colour(load_examples(dataset)[0]) == (0, 0, 255)


def test_the_karpathy_split_uses_addresses_or_local_images(hub, put_images, tmp_path):
    row = {"filepath": "val2014", "filename": "9.jpg", "url": "http://example.invalid/9.jpg", "cocoid": 9}
    hub(test=datasets.Dataset.from_list([row | {"sentences": ["one"], "split": "test"}]))
    put_images("val2014/9.jpg")
    assert load_examples("yerevann/coco-karpathy")[0].image == row["url"]
    assert load_examples("yerevann/coco-karpathy", images=tmp_path)[0].image == str(tmp_path / "val2014" / "9.jpg")


@pytest.mark.filterwarnings("ignore:.*several splits")
@pytest.mark.parametrize(
    ("available", "options", "expected"),
    [
        ("train validation test", {"split": "test", "prefer_split": "train"}, "test"),
        ("train validation test", {"split": "val"}, "validation"),
        ("train val2014 test", {"prefer_split": "validation"}, "val2014"),
        ("train test", {"prefer_split": "validation"}, "test"),
        ("train extra", {"prefer_split": "validation"}, None),
        ("validation test", {"prefer_split": "train"}, None),
        ("train test", {}, None),
        ("train", {"split": "test"}, None),
    ],
)
def test_choice_of_split(hub, make, available, options, expected):
    splits = {name: make(question=[name]) for name in available.split()}
    hub(**splits)
    for source in ("someone/shelves", datasets.DatasetDict(splits)):
        if expected is None:
            with pytest.raises(DataError, match="Choose one of"):
                load_examples(source, **options)
        else:
            assert load_examples(source, **options)[0].question == expected


def test_evaluating_on_the_only_training_split_is_noted(make):
    with pytest.warns(UserWarning, match="no validation split"):
        load_examples(datasets.DatasetDict(train=make(question=["Q"])), prefer_split="validation")


def test_an_unknown_id_names_both_readings(monkeypatch):
    def refuse(repo, config):
        raise FileNotFoundError("It does not exist.")

    monkeypatch.setattr(datasets, "load_dataset_builder", refuse)
    with pytest.raises(DataError, match="data/shelves from the Hub, and there is no such file"):
        load_examples("data/shelves")
    with pytest.raises(FileNotFoundError, match=r"no data file data/shelves\.csv"):
        load_examples("data/shelves.csv")


@pytest.fixture
def file_repository(monkeypatch, tmp_path):
    """Resolve any Hub id to the directory `repository`, through the builders of `datasets`."""
    load_builder = datasets.load_dataset_builder
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_: load_builder(str(tmp_path / "repository")))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("layout", ["csv", "shards", "gzip", "jsonl", "imagefolder"])
def test_hub_text_files_keep_answers_as_typed(file_repository, write, put_images, tmp_path, layout, streaming):
    expected, image = ["1.50", "007", "None"], (tmp_path / "a.png").as_posix()

    def format_table(answers, path=image):
        return "file_name,question,answer\n" + "".join(f"{path},Q,{answer}\n" for answer in answers)

    files = {
        "csv": {"train.csv": format_table(expected)},
        "shards": {"train-0.csv": format_table(expected[:2]), "train-1.csv": format_table(expected[2:])},
        "gzip": {"train.csv.gz": gzip.compress(format_table(expected).encode())},
        "jsonl": {
            "train.jsonl": "".join(
                f'{{"image": "{image}", "question": "Q", "answer": {answer}}}\n'
                for answer in ("1.50", '"007"', '"None"')
            )
        },
        "imagefolder": {"train/metadata.csv": format_table(expected, "c.png")},
    }
    for name, content in files[layout].items():
        write(f"repository/{name}", content)
    if layout == "imagefolder":
        put_images("repository/train/c.png", "repository/train/d.png")
    examples = list(load_examples("someone/prices", streaming=streaming))
    assert [example.answers[0] for example in examples] == expected
    assert colour(examples[-1]) == (255, 0, 0)


@pytest.mark.filterwarnings("ignore:.*several splits")
@pytest.mark.parametrize("streaming", [False, True])
def test_a_split_column_selects_rows_of_a_single_stored_split(hub, make, streaming):
    dataset = make(["red"] * 3, question=list("abc"), split=["test", "train", "restval"])
    hub(train=dataset)
    for source in ("someone/shelves", datasets.DatasetDict(train=dataset), dataset):
        for options, expected in [
            ({"prefer_split": "train"}, "bc"),
            ({"split": "test"}, "a"),
            ({"split": "all"}, "abc"),
        ]:
            assert "".join(e.question for e in load_examples(source, streaming=streaming, **options)) == expected
        with pytest.raises(DataError, match="or 'all'"):
            load_examples(source, streaming=streaming)


def test_test_rows_in_a_stored_training_split_are_bad_rows(make):
    mixed = make(["red"] * 2, question=list("ab"), split=["train", "test"])
    with pytest.raises(DataError, match="row 1: its split column says 'test'"):
        load_examples(datasets.DatasetDict(train=mixed, test=mixed), split="train")


@pytest.mark.parametrize("streaming", [False, True])
def test_the_training_split_includes_restval(hub, make, streaming):
    splits = {name: make(question=[name]) for name in ("restval", "train", "test")}
    hub(**splits)
    for source in ("someone/shelves", datasets.DatasetDict(splits)):
        examples = load_examples(source, split="train", streaming=streaming)
        assert [(example.id, example.question) for example in examples] == [(0, "train"), (1, "restval")]
