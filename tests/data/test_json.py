import json
import random

import pytest

from qavit_hf.data import DataError, load_examples

ROWS = [{"image": "a.png", "question": "Q", "answer": "x"}, {"image": "b.png", "question": "R", "answer": "y"}]


def pairs(path, **options):
    return [(example.question, example.answers) for example in load_examples(path, **options)]


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
@pytest.mark.parametrize(
    "content", ["\n".join(map(json.dumps, ROWS)), ROWS, json.dumps(ROWS, indent=2).encode("utf-16")]
)
def test_content_decides_between_json_and_json_lines(write, name, content):
    assert pairs(write(name, content)) == [("Q", ("x",)), ("R", ("y",))]


@pytest.mark.parametrize(
    "content",
    [
        {"version": 1, "info": {"by": "me"}, "data": ROWS},
        {"source": {"by": "me"}, "data": ROWS},
        {"q1": ROWS[0], "q2": ROWS[1]},
        {key: [row[key] for row in ROWS] for key in ROWS[0]},
        {key: {str(i): row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]},
        {"columns": list(ROWS[0]), "index": [0, 1], "data": [list(row.values()) for row in ROWS]},
        "\n".join(json.dumps(row, indent=1) for row in ROWS),
        [ROWS[0], {"Image": "b.png", "Question": "R", "Answer": "y"}],
        {"image": "a.png", "questions": ["Q", "R"], "answers": ["x", "y"]},
        [{"image": "a.png", "qa_pairs": [{"question": "Q", "answer": "x"}, {"question": "R", "answers": ["y"]}]}],
    ],
)
def test_shapes_of_json(write, content):
    assert pairs(write("t.json", content)) == [("Q", ("x",)), ("R", ("y",))]


def test_values_stay_as_typed(write):
    line = '{"id": 7.0, "image": "a.png", "question": "Q", "answers": [1.50, 2, 1e3, "007", true, "null", "a, b"]}'
    (example,) = load_examples(write("t.jsonl", line))
    assert example.answers == ("1.50", "2", "1e3", "007", "true", "null", "a, b")
    assert {type(answer) for answer in example.answers} == {str}
    assert example.id == 7


@pytest.mark.parametrize("seed", range(3))
def test_a_long_document_reads_as_a_parser_reads_it(write, seed):
    rng = random.Random(seed)
    texts = ["x" + "".join(rng.choices('ab"\\]},é\n😀', k=rng.randrange(400))) + "x" for _ in range(1500)]
    rows = [{"image": "a.png", "question": text, "answer": rng.randrange(10**9)} for text in texts]
    path = write("t.json", json.dumps({"data": rows}, indent=rng.choice([None, 1]), ensure_ascii=seed % 2))
    assert pairs(path) == [(row["question"], (str(row["answer"]),)) for row in rows]


def test_bad_lines_are_reported_together(write):
    good = json.dumps(ROWS[0])
    lines = [
        '{"image": ',
        good,
        "",
        "[1]",
        good.replace('"Q"', "null"),
        good.replace('"x"', '{"n": 1}'),
        '{"image": 1}',
    ]
    with pytest.raises(DataError) as caught:
        load_examples(write("t.jsonl", "\n".join(lines)))
    assert [problem.split(":")[0] for problem in caught.value.problems] == [
        f"t.jsonl line {n}" for n in (1, 4, 5, 6, 7)
    ]


@pytest.mark.parametrize("cut", [1, 3, 30])
def test_a_cut_document_is_an_error(write, cut):
    with pytest.raises(DataError, match=r"t\.json: line \d+ is not valid JSON"):
        load_examples(write("t.json", json.dumps(ROWS, indent=1)[:-cut]))


def test_a_conversation_gives_an_example_for_each_exchange(write):
    said = ["<image>\nWho?", "me", "Where?\n<image>", "here"]
    turns = [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(said)]
    examples = load_examples(write("t.json", [{"id": 7, "image": "a.png", "conversations": turns}]))
    assert [(e.id, e.question, e.answers) for e in examples] == [("7-0", "Who?", ("me",)), ("7-1", "Where?", ("here",))]


def test_chat_messages(write):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "me"}]},
    ]
    assert pairs(write("t.json", [{"images": ["a.png"], "messages": messages}])) == [("Who?", ("me",))]
    with pytest.raises(DataError, match="record 1: it has 2 images"):
        pairs(write("t.json", [{"images": ["a.png", "b.png"], "messages": messages}]))


def test_repeated_ids(write):
    with pytest.raises(DataError, match="record 2: the id 1 is also that of record 1"):
        load_examples(write("t.json", [row | {"question_id": 1} for row in ROWS]))
    with pytest.warns(UserWarning, match="repeats ids"):
        assert [e.id for e in load_examples(write("t.json", [row | {"id": 1} for row in ROWS]))] == [1, "1#2"]


def test_lists_named_after_splits_are_splits(write):
    assert pairs(write("t.json", {"train": ROWS[:1], "test": ROWS[1:]}), split="test") == [("R", ("y",))]
