import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qavit_hf.metrics import cider, tokenize_caption


@pytest.mark.parametrize(
    ("caption", "tokens"),
    [
        ("The man's dog can't run, he's gonna sit.", "the man 's dog ca n't run he 's gon na sit"),
        ("A U.S. flag on St. Mary's at 3:30 p.m.", "a u.s. flag on st. mary 's at 3:30 p.m."),
        ("A sign (red) says [STOP]", "a sign -lrb- red -rrb- says -lsb- stop -rsb-"),
        ("It costs $3.50, or 50% of 1,000.", "it costs $ 3.50 or 50 % of 1,000"),
        ('"Hello," she said... the boys\' toys -- ok', "hello she said the boys toys ok"),
        ("AT&T and a&w, black/white t-shirt", "at&t and a & w black/white t-shirt"),
        ("rock 'n' roll at six o'clock in the '90s", "rock 'n' roll at six o'clock in the '90s"),
        ("Bus no. 5 says no. Wow!!", "bus no. 5 says no wow !!"),
        ("Letter A. Then plan B. again", "letter a then plan b. again"),
        ("a dog,a cat.The 3.5mm jack", "a dog a cat.the 3.5 mm jack"),
        ("“Café” — it’s £5\nnow 😀", "café it 's # 5 now"),
        (" ", ""),
    ],
)
def test_tokens_are_those_of_the_coco_scorer(caption, tokens):
    assert tokenize_caption(caption) == tokens.split()


def test_a_perfect_caption_scores_ten_and_an_empty_one_zero():
    references = [["two dogs run fast"], ["one red bus waits"], ["some birds fly south"]]
    assert cider(["Two dogs run fast.", "", "purple"], references).rows == pytest.approx((10, 0, 0))


def test_one_image_warns():
    with pytest.warns(UserWarning, match="one image always scores 0"):
        assert cider(["two dogs"], [["two dogs"]]).score == 0


def by_definition(predictions, references):
    def ngrams(text, n):
        return Counter(zip(*(text.split()[i:] for i in range(n)), strict=False))

    def vector(text, n):
        rows_with = Counter(gram for row in references for gram in {g for r in row for g in ngrams(r, n)})
        return {g: count * math.log(len(references) / max(rows_with[g], 1)) for g, count in ngrams(text, n).items()}

    def similarity(prediction, reference, n):
        p, r = vector(prediction, n), vector(reference, n)
        cosine = sum(min(p.get(g, 0), r[g]) * r[g] for g in r) / (
            math.hypot(*p.values()) * math.hypot(*r.values()) or 1
        )
        return cosine * math.exp(-((ngrams(prediction, 2).total() - ngrams(reference, 2).total()) ** 2) / 72)

    return [
        10 * sum(similarity(prediction, reference, n) for reference in row for n in (1, 2, 3, 4)) / 4 / len(row)
        for prediction, row in zip(predictions, references, strict=True)
    ]


captions = st.lists(st.sampled_from(["a", "dog", "on", "grass"]), max_size=7).map(" ".join)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(captions, st.lists(captions, min_size=1, max_size=3)), min_size=2, max_size=5))
def test_scores_follow_the_definition(rows):
    predictions, references = zip(*rows, strict=True)
    assert cider(predictions, references).rows == pytest.approx(by_definition(predictions, references))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(max_size=30))
def test_any_text_gives_tokens_without_spaces(text):
    assert all(token.split() == [token] for token in tokenize_caption(text))
