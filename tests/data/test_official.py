import pickle

import pytest

from qavit_hf.data import DataError, load_examples
from qavit_hf.data.mixes import MIXES, load_mix

COCO = "COCO_train2014_000000000009.jpg"
TEN = [{"answer": "yes"}] * 9 + [{"answer": "no"}]
ANSWERS = ("yes",) * 9 + ("no",)
ASKED = {"question": "Q", "answers": ["A", "B"]}
BOOK = {"imageURL": "http://example.invalid/x.gif", "questions": ["Q"], "answers": ["2016"], "split": 1}
TEXTCAPS = {"image_id": "ab", "image_name": "ab", "image_path": "train/ab.jpg", "reference_strs": ["one", "two"]}
KARPATHY = {"filepath": "train2014", "filename": COCO, "cocoid": 9, "sentences": [{"raw": "one", "tokens": ["one"]}]}

# Benchmark, file, content, image, and the one example's id, question and answers.
FILES = [
    ("visual_genome", "question_answers.json",
     [{"id": 1, "qas": []}, {"id": 4, "qas": [{"question": "Q", "answer": "Two.", "qa_id": 8, "image_id": 4}]}],
     "VG_100K_2/4.jpg", (8, "Q", ("Two.",))),
    ("textvqa", "TextVQA_0.5.1_train.json",
     {"data": [ASKED | {"question_id": 3, "image_id": "ab", "question_tokens": ["q"]}]},
     "train_images/ab.jpg", (3, "Q", ("A", "B"))),
    ("stvqa", "train_task_3.json", {"data": [ASKED | {"question_id": 3, "file_path": "icdar/1.jpg"}]},
     "icdar/1.jpg", (3, "Q", ("A", "B"))),
    ("ocr_vqa", "dataset.json", {"0761": BOOK}, "images/0761.gif", ("0761-0", "Q", ("2016",))),
    ("docvqa", "train_v1.0_withQT.json", {"data": [ASKED | {"questionId": "3", "image": "documents/p.png"}]},
     "spdocvqa_images/p.png", (3, "Q", ("A", "B"))),
    ("infographicvqa", "infographicsVQA_train_v1.0.json",
     {"data": [ASKED | {"questionId": 3, "image_local_name": "1.jpeg"}]}, "images/1.jpeg", (3, "Q", ("A", "B"))),
    ("chartqa", "train/train_human.json", [{"imgname": "c.png", "query": "Q", "label": "85"}],
     "train/png/c.png", ("human_0", "Q", ("85",))),
    ("textcaps", "TextCaps_0.1_train.json", {"data": [TEXTCAPS | {"caption_str": text} for text in ("one", "two")]},
     "train_images/ab.jpg", ("ab", None, ("one", "two"))),
    ("coco_captions", "dataset_coco.json", {"images": [KARPATHY | {"split": "restval"}], "dataset": "coco"},
     f"train2014/{COCO}", (9, None, ("one",))),
    ("coco_captions", "annotations/captions_train2014.json",
     {"info": {}, "images": [{"id": 9, "file_name": COCO}], "licenses": [{"id": 1}],
      "annotations": [{"image_id": 9, "id": n, "caption": text} for n, text in enumerate(["one \n", "two"])]},
     f"train2014/{COCO}", (9, None, ("one", "two"))),
    ("coco_captions", "coco_karpathy_train.json",
     [{"image": f"train2014/{COCO}", "caption": text, "image_id": "coco_9"} for text in ("one", "two")],
     f"train2014/{COCO}", (9, None, ("one", "two"))),
    ("vizwiz", "Annotations/val.json", [{"image": "VizWiz_val_1.jpg", "question": "Q", "answers": TEN}],
     "val/VizWiz_val_1.jpg", ("VizWiz_val_1.jpg", "Q", ANSWERS)),
    ("vizwiz", "test.json", [{"image": "VizWiz_test_1.jpg", "question": "Q"}],
     "VizWiz_test_1.jpg", ("VizWiz_test_1.jpg", "Q", ())),
]  # fmt: skip


@pytest.fixture
def write_vqav2(write):
    def write_part(part, question_id=9000, labelled=True):
        question = {"image_id": 9, "question": "Q", "question_id": question_id}
        label = {"question_id": question_id, "answers": TEN, "answer_type": "yes/no"}
        paths = [write(f"vqav2/v2_OpenEnded_mscoco_{part}_questions.json", {"questions": [question]})]
        if labelled:
            paths.append(write(f"vqav2/v2_mscoco_{part}_annotations.json", {"annotations": [label]}))
        return paths

    return write_part


@pytest.mark.parametrize(("benchmark", "name", "content", "image", "expected"), FILES, ids=[file[1] for file in FILES])
def test_official_layouts(write, put_images, tmp_path, benchmark, name, content, image, expected):
    put_images(image)
    path = write(name, content)
    (example,) = examples = load_examples(path)
    assert examples.name == examples.benchmark == benchmark
    assert (example.id, example.question, example.answers) == expected
    assert example.image == str(tmp_path / image)
    assert example.weight == (0.2 if benchmark == "visual_genome" else 1)
    assert list(pickle.loads(pickle.dumps(load_examples(path, streaming=True)))) == [example]


def test_vqav2_is_read_from_either_of_its_files(write_vqav2, put_images):
    put_images(f"vqav2/train2014/{COCO}")
    for path in write_vqav2("train2014"):
        (example,) = load_examples(path)
        assert (example.id, example.answers, example.type) == (9000, ANSWERS, "yes/no")


def test_vqav2_without_annotations(write_vqav2, put_images, recwarn):
    put_images("vqav2/test2015/COCO_test2015_000000000009.jpg", f"vqav2/{COCO}")
    assert load_examples(write_vqav2("test-dev2015", labelled=False)[0])[0].answers == ()
    assert not recwarn
    with pytest.warns(UserWarning, match="no annotations file"):
        load_examples(write_vqav2("train2014", labelled=False)[0])


def test_only_the_chosen_split_needs_its_images(write, put_images):
    put_images("1.gif")
    path = write("dataset.json", {"1": BOOK, "2": BOOK | {"split": 3}})
    assert [example.id for example in load_examples(path, split="train")] == ["1-0"]
    with pytest.raises(DataError, match=r"record 2: the image '2\.gif'"):
        load_examples(path, split="test")


@pytest.mark.parametrize(
    "content",
    [
        {"questions": [{"image_id": "a", "question": "Q", "question_id": 1, "answer": "A"}]},
        {"annotations": [{"question_id": 1, "image_path": "a.png", "question": "Q", "answers": ["A"]}]},
        {"images": [{"id": 1, "file_name": "a.png", "question": "Q", "answer": "A"}]},
        {"data": [{"questionId": 1, "image": "a.png", "question": "Q", "answer": "A"}]},
        [{"id": 1, "image_path": "a.png", "qas": [{"question": "Q", "answer": "A"}]}],
        [{"imgname": "a.png", "query": "Q", "answer": "A"}],
    ],
)
def test_a_file_that_only_resembles_an_official_one_loses_nothing(write, content):
    (example,) = examples = load_examples(write("mine.json", content))
    assert (examples.benchmark, example.question, example.answers) == (None, "Q", ("A",))


def test_a_damaged_record_is_named(write):
    path = write("test_human.json", [{"imgname": "a.png", "query": "Q", "label": "1"}, {"imgname": "a.png"}])
    with pytest.raises(DataError, match="record 2: it has no 'query'"):
        load_examples(path)


def test_mixes_grow_as_in_the_paper():
    assert [len(names) for names in MIXES.values()] == [5, 7, 10]


def test_a_mix_loads_its_training_files(write, write_vqav2, put_images, tmp_path):
    for benchmark, name, content, image, _ in FILES[:9]:
        write(f"{benchmark}/{name}", content)
        if benchmark not in ("coco_captions", "textcaps"):
            put_images(f"{benchmark}/{image}")
    write_vqav2("train2014")
    write_vqav2("val2014", 9001)
    put_images(f"coco/train2014/{COCO}", "coco/val2014/COCO_val2014_000000000009.jpg")
    tasks = load_mix("vqa+cap+doc", tmp_path)
    assert {name: examples.benchmark for name, examples in tasks.items()} == {
        name: name for name in MIXES["vqa+cap+doc"]
    }
    assert tasks["vqav2"].where(1) == "v2_OpenEnded_mscoco_val2014_questions.json record 1"


def test_a_mix_reports_all_missing_sets(tmp_path):
    with pytest.raises(DataError) as caught:
        load_mix("vqa", tmp_path)
    assert {problem.split(":")[0] for problem in caught.value.problems} == set(MIXES["vqa"])
    with pytest.raises(ValueError, match=r"vqa\+cap"):
        load_mix("all", tmp_path)


@pytest.mark.parametrize(
    ("name", "benchmark", "count", "has_images"),
    [
        ("vqav2/allennlp_fixture_questions.json", "vqav2", 3, True),
        ("vqav2/allennlp_fixture_annotations.json", "vqav2", 3, True),
        ("vqav2/subset20_questions.json", "vqav2", 20, False),
        ("visual_genome/question_answers.json", "visual_genome", 8, True),
        ("docvqa/val_v1.0.json", "docvqa", 12, True),
        ("chartqa/test_augmented.json", "chartqa", 20, False),
        ("coco_captions/captions_val2017.json", "coco_captions", 20, False),
        ("vizwiz/val.json", "vizwiz", 20, False),
        ("ocr_vqa/dataset.json", "ocr_vqa", 5, False),
        ("llava/llava_v1_5_mix_sample.json", None, 109, False),
    ],
)
def test_published_files(test_data, name, benchmark, count, has_images):
    examples = load_examples(test_data / "formats" / name, check_images="decode" if has_images else "none")
    assert (examples.benchmark, len(examples)) == (benchmark, count)
    assert all(example.answers for example in examples)
