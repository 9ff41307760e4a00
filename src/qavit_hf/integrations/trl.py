"""Restore the questions that TRL's `GRPOTrainer` discards.

It keeps only each prompt's `input_ids`, and gets the image inputs later by processing chats that have no text. So the
processor records the question of each prompt that it returns as a list, and adds a `QuestionLookup` to those image
inputs. Parsing `input_ids` would not be exact: cues share the user's turn, and a completion can spell a new turn.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

# Far more than the distinct prompts of one process's generation batch.
_MAX_PROMPT_COUNT = 65_536


class QuestionRegistry:
    """The questions of the most recent prompts, by a hash of each prompt's token ids."""

    def __init__(self) -> None:
        self._questions: OrderedDict[int, str] = OrderedDict()

    def add_prompt(self, prompt_ids: Sequence[int], question: str) -> None:
        *_, key = _hash_prefixes(prompt_ids)
        self._questions.pop(key, None)
        self._questions[key] = question
        if len(self._questions) > _MAX_PROMPT_COUNT:
            self._questions.popitem(last=False)

    def find_question(self, ids: Sequence[int]) -> str:
        """Return the question of the longest prompt that `ids` starts with."""
        for key in reversed(list(_hash_prefixes(ids))):
            if (question := self._questions.get(key)) is not None:
                return question
        raise ValueError(
            "The image inputs have no question, and `input_ids` does not start with a prompt that their processor "
            "tokenized. In a `rollout_func`, get `prompt_ids` from `trainer.processing_class.apply_chat_template("
            "prompts, tokenize=True, return_tensors=None, padding=False)`."
        )


@dataclass(frozen=True, eq=False)
class QuestionLookup:
    """The model's `question_lookup` input, for images that were processed separately from their prompts.

    Attributes:
        encode_questions: Returns `question_input_ids` and `question_attention_mask`, given each image's question.
        placeholder_ids: The `input_ids` of the image-only chats.
        image_counts: The number of images in each of those chats.
    """

    registry: QuestionRegistry
    encode_questions: Callable[[Sequence[str]], dict[str, Tensor]]
    image_token_id: int
    placeholder_ids: Tensor
    image_counts: Sequence[int]

    def find_question_inputs(
        self, input_ids: Tensor, attention_mask: Tensor | None
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Return `question_input_ids` and `question_attention_mask`. This copies `input_ids` to the CPU."""
        input_ids = input_ids.cpu()
        if input_ids.equal(self.placeholder_ids):
            return None, None
        masks = torch.ones_like(input_ids) if attention_mask is None else attention_mask.cpu()
        rows = [ids[mask.bool()].tolist() for ids, mask in zip(input_ids, masks, strict=True)]
        questions = [self.registry.find_question(ids) for ids in rows if self.image_token_id in ids]
        if not any(questions):
            return None, None
        pairs = zip(questions, self.image_counts, strict=True)
        inputs = self.encode_questions([question for question, count in pairs for _ in range(count)])
        return inputs["question_input_ids"], inputs["question_attention_mask"]


def _hash_prefixes(ids: Sequence[int]) -> Iterator[int]:
    return accumulate(ids, lambda state, token_id: hash((state, token_id)), initial=0)
