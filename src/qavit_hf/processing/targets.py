"""Training answers as rows of labels, one for each distinct answer to a question."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qavit_hf.processing.padding import as_list
from qavit_hf.processing.tokenization import stripped


def distinct_answers(answers: Sequence[Any], questions: int) -> tuple[list[int], list[str], dict[str, Tensor]]:
    """Count the annotators' answers.

    Returns:
        Each distinct answer's question, and its text. Then, if a question has several, the model's `answer_index`
        and `answer_weights`: the share of the annotators who gave it.
    """
    if len(answers) != questions:
        raise ValueError(f"Got {len(answers)} answers for {questions} questions.")
    rows, texts, weights = [], [], []
    for row, given in enumerate(map(as_list, answers)):
        for answer, count in Counter(stripped(answer, "answer") for answer in given or [None]).items():
            rows.append(row)
            texts.append(answer)
            weights.append(count / len(given))
    several = len(rows) > questions
    return rows, texts, {"answer_index": torch.tensor(rows), "answer_weights": torch.tensor(weights)} if several else {}
