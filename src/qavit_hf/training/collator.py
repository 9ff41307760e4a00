"""Batches of examples as the model's tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from qavit_hf.data import load_examples
from qavit_hf.data.captions import caption_prompt
from qavit_hf.examples import Example
from qavit_hf.processing.base import BaseProcessor
from qavit_hf.processing.chat import Chat


@dataclass
class QAViTCollator:
    """Collates `Example`s, or rows that `load_examples` reads, for a plain `transformers.Trainer` or a data loader.

    Attributes:
        seed: Fixes which prompt each captioning example gets.
        has_questions: Whether the data has questions, which get the short-answer instruction. The processor records it.
    """

    processor: BaseProcessor
    seed: int = 0
    has_questions: bool = True

    def __post_init__(self) -> None:
        # A data loader's workers have their own copies of the processor, so this cannot wait for the first batch.
        if self.has_questions:
            self.processor.trained_with_prompt = True

    def __call__(self, rows: Sequence[Example | Mapping[str, Any]]) -> dict[str, Any]:
        examples = [row if isinstance(row, Example) else _read(row) for row in rows]
        questions = [
            # A row that came as a dict may have no id of its own.
            caption_prompt(self.seed, f"{row.id} {row.answers[:1]}") if row.question is None else row.question
            for row in examples
        ]
        batch = self.processor.encode_chats(
            [Chat.of_question(question, row.image) for question, row in zip(questions, examples, strict=True)],
            answers=[example.answers for example in examples],
            cues=[example.cues for example in examples] if self.processor.cues else None,
            brief=[example.question is not None for example in examples],
        )
        if any(example.weight != 1 for example in examples):
            weights = torch.tensor([float(example.weight) for example in examples])
            batch["answer_weights"] = weights[batch.get("answer_index", ...)] * batch.get("answer_weights", 1)
        return dict(batch)


def _read(row: Mapping[str, Any]) -> Example:
    if not row:
        raise ValueError("The Trainer has dropped this row's columns. Set `remove_unused_columns=False`.")
    return next(iter(load_examples([dict(row)])))
