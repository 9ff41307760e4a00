"""Build the language model's input rows: token ids, and the host's other per-token inputs."""

import operator
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from torch import Tensor

from qavit_hf.examples import Cues
from qavit_hf.loss import IGNORE
from qavit_hf.processing.cue_prompts import fit_cues
from qavit_hf.processing.padding import Padding, pad
from qavit_hf.processing.rendering import Prompt, insert_images
from qavit_hf.processing.targets import distinct_answers
from qavit_hf.processing.tokenization import MAX_TOKEN_CHARACTERS, TextEncoder

if TYPE_CHECKING:
    from qavit_hf.processing.processor import QAViTProcessor

Row = dict[str, list[int]]
"""Equally long lists by input name: `input_ids`, and others such as `mm_token_type_ids` or `labels`."""


class RowEncoder:
    """Encodes the rows of one call to `processor`.

    Args:
        type_id_names: The host's per-token inputs, which are 0 for text.
        return_assistant_masks: Whether rows have `assistant_masks`.
    """

    def __init__(
        self,
        processor: "QAViTProcessor",
        encoder: TextEncoder,
        layout: Padding,
        type_id_names: Sequence[str],
        return_assistant_masks: bool,
    ) -> None:
        self._processor, self._encoder, self._layout = processor, encoder, layout
        self._type_id_names, self._return_assistant_masks = type_id_names, return_assistant_masks
        token = processor.host_spec.image_token(processor.host_processor)
        self._placeholder = None if token is None else encoder.tokenizer.convert_tokens_to_ids(token)

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Return the ids of the prompt's text. Raises a `ValueError` if they alone exceed the context length."""
        text = prompt.render(self._encoder, "")
        is_truncated = prompt.is_preformatted and self._layout.truncation_length is not None
        if not is_truncated and len(text) > MAX_TOKEN_CHARACTERS * self._processor.context_length:
            raise self._create_context_error(f"{len(text):,} characters")
        ids = self._encode(prompt, text)
        if not is_truncated:
            self._check_context(ids)
        return ids

    def build_row(self, prompt: Prompt, ids: list[int], images: Sequence[tuple[Mapping[str, Tensor], Cues]]) -> Row:
        """Add the images' tokens and cues to the `ids` from `tokenize`, given each image's tensors and cues."""
        processor, encoder = self._processor, self._encoder
        image_ids = [view["input_ids"][0].tolist() if "input_ids" in view else [] for view, _ in images]

        @cache
        def encode_with_cues(cues: str) -> list[int]:
            # T5 and BERT read a line break as a space, so the last cue would run on into a bare question.
            separator = "Question: " if prompt.starts_with_question and not encoder.keeps_lines else ""
            return self._encode(prompt, prompt.render(encoder, cues + separator)) if cues else ids

        def expand_ids(cues: str) -> list[int]:
            return insert_images(encode_with_cues(cues), self._placeholder, encode_with_cues(cues), image_ids)

        # Room is kept for the longest answer, so that a prompt is the same in training as when it is answered.
        context = processor.context_tokens or encoder.tokenizer.model_max_length
        room = context - (0 if processor.encoder_decoder else processor.max_answer_tokens + 1)
        cues = fit_cues(
            expand_ids, [cues for _, cues in images], prompt.question, encoder, processor.max_cue_tokens, room
        )
        text_ids = encode_with_cues(cues)
        row = {"input_ids": expand_ids(cues)}
        columns = {name: [0] * len(text_ids) for name in self._type_id_names}
        if self._return_assistant_masks:
            columns["assistant_masks"] = self._compute_assistant_mask(prompt, cues, text_ids)
        for name, values in columns.items():
            pairs = zip(images, image_ids, strict=True)
            image_values = [
                view[name][0].tolist() if name in view else [0] * len(tokens) for (view, _), tokens in pairs
            ]
            row[name] = insert_images(text_ids, self._placeholder, values, image_values)
        return self._truncate(row) if prompt.is_preformatted else row

    def add_answers(self, rows: Sequence[Row], answers: Sequence[Any]) -> tuple[list[Row], dict[str, Tensor]]:
        """Return the input rows, which for a decoder end in each distinct answer, and the other training tensors."""
        processor, encoder = self._processor, self._encoder
        indices, texts, weights = distinct_answers(answers, len(rows))
        prefix = "" if encoder.adds_space or processor.encoder_decoder else processor.host_spec.answer_prefix
        for text in texts:
            processor.check_answer(text)
        targets = [[*encoder.encode(prefix + encoder.protect(text)), processor.stop_token_id] for text in texts]
        if processor.encoder_decoder:
            return list(rows), weights | {"labels": pad(targets, IGNORE)}
        answered = []
        for index, target in zip(indices, targets, strict=True):
            ids = rows[index]["input_ids"]
            row = {name: values + [0] * len(target) for name, values in rows[index].items()}
            answered.append(row | {"input_ids": ids + target, "labels": [IGNORE] * len(ids) + target})
        return answered, weights

    def collate(self, rows: Sequence[Row], as_lists: bool) -> dict[str, Tensor | list[list[int]]]:
        """Pad the rows and add `attention_mask`. Only lists can stay unpadded, under `padding=False`."""
        for row in rows:
            self._check_context(row["input_ids"])
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        columns["attention_mask"] = [[1] * len(ids) for ids in columns["input_ids"]]
        side, width = self._layout.side(self._processor.encoder_decoder), self._layout.width(columns["input_ids"])
        if as_lists and self._layout.padding in (False, "do_not_pad"):
            return dict(columns)
        fill_values = {"input_ids": self._encoder.tokenizer.pad_token_id or 0, "labels": IGNORE}
        tensors = {name: pad(values, fill_values.get(name, 0), side, width) for name, values in columns.items()}
        return {name: tensor.tolist() if as_lists else tensor for name, tensor in tensors.items()}

    def _encode(self, prompt: Prompt, text: str) -> list[int]:
        return self._encoder.encode(text, framed=self._layout.add_special_tokens or not prompt.is_preformatted)

    def _compute_assistant_mask(self, prompt: Prompt, cues: str, ids: list[int]) -> list[int]:
        """Mark each of `ids` that overlaps a `{% generation %}` block of the chat template."""
        if prompt.find_assistant_spans is None:
            raise ValueError("`return_assistant_tokens_mask` needs a chat template, and this host has none.")
        text, mask = prompt.render(self._encoder, cues), [0] * len(ids)
        for span in prompt.find_assistant_spans(cues):
            before, through = (self._encode(prompt, text[:index]) for index in span)
            start, end = _count_common_prefix(before, ids), _count_common_prefix(through, ids)
            # A token that crosses the end of the block belongs to it.
            end = min(end + (end < len(through)), len(ids))
            mask[start:end] = [1] * (end - start)
        return mask

    def _truncate(self, row: Row) -> Row:
        if (length := self._layout.truncation_length) is None:
            return row
        kept = slice(-length, None) if self._encoder.tokenizer.truncation_side == "left" else slice(length)
        ids = row["input_ids"]
        if self._placeholder is not None and ids[kept].count(self._placeholder) != ids.count(self._placeholder):
            raise ValueError(
                f"max_length={length} would truncate the image tokens of an input of {len(ids)} tokens. Raise "
                "`max_length`, set it to None, or lower `max_tiles`."
            )
        return {name: values[kept] for name, values in row.items()}

    def _check_context(self, ids: list[int]) -> None:
        if len(ids) > self._processor.context_length:
            raise self._create_context_error(f"{len(ids):,} tokens")

    def _create_context_error(self, size: str) -> ValueError:
        return ValueError(
            f"An input has {size}, over the model's context length of {self._processor.context_length:,} tokens "
            "(`context_tokens`). Shorten the chat, or use fewer images or tiles."
        )


def _count_common_prefix(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))
