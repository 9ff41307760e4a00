"""A chat as the host's prompt: its text, and its tokens with the images' among them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qavit_hf.hosts import Host
from qavit_hf.processing.chat import Chat, Turn
from qavit_hf.processing.tokenization import TextEncoder


@dataclass(frozen=True)
class Prompt:
    """The text of one row of the language model's input.

    Attributes:
        render: Given an encoder and the cues' text, returns the prompt with users' text protected for that encoder.
        question: The tower's question for each of the row's images; empty if the last user turn has no text.
        starts_with_question: Whether the question directly follows the cues.
        is_preformatted: Whether the caller chose the format, so that `add_special_tokens` and `truncation` apply.
        is_image_only: Whether the prompt ends with a user turn that has only images, and requests no reply.
        find_assistant_spans: Given the cues' text, returns the character spans of the `{% generation %}` blocks.
    """

    render: Callable[[TextEncoder, str], str]
    question: str
    image_count: int
    starts_with_question: bool = False
    is_preformatted: bool = False
    is_image_only: bool = False
    find_assistant_spans: Callable[[str], list[tuple[int, int]]] | None = None


def render(
    host: Host, host_processor: Any, chat: Chat, question: str, prompt: str, encoder: TextEncoder, cues: str = ""
) -> str:
    """The chat in the host's format, with users' text protected for `encoder`.

    Args:
        question: The last user turn's text, once checked.
        prompt: The text around `{question}`.
        cues: Text about the images, which goes ahead of the prompt.
    """
    question, cues = encoder.protect(question), encoder.protect(cues)
    asked = cues + prompt.replace("{question}", question)
    if getattr(host_processor, "chat_template", None) is None:
        if len(chat.turns) > 1 or len(chat.images) > 1:
            raise ValueError("This model's host has no chat format. Give it one image and one user turn.")
        return host.template.replace("{text}", asked)
    contents = [_parts(turn, encoder.protect(turn.text), encoder) for turn in chat.turns]
    asking = chat.turns[chat.question_turn]
    if asking.layout:
        before, _, after = prompt.partition("{question}")
        parts = [cues + before, *contents[chat.question_turn], after.replace("{question}", question)]
        contents[chat.question_turn] = [part for part in parts if part != ""]
    else:
        contents[chat.question_turn] = _parts(asking, asked, encoder)
    messages = [
        {
            "role": turn.role,
            "content": [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts],
        }
        for turn, parts in zip(chat.turns, contents, strict=True)
    ]
    return host_processor.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=chat.reply, continue_final_message=chat.prefill
    )


def insert_images(ids: list[int], placeholder: int | None, values: list[int], images: list[list[int]]) -> list[int]:
    """Return `values`, one for each of `ids`, with each image's values at its placeholder, or else in front."""
    if placeholder is None or placeholder not in ids:
        return [value for image in images for value in image] + values
    if ids.count(placeholder) != len(images):
        raise ValueError(
            f"The prompt has {ids.count(placeholder)} image placeholders for {len(images)} images. The host's "
            "format adds one for each image, so leave them out of the `prompt` setting."
        )
    remaining, pairs = iter(images), zip(ids, values, strict=True)
    return [item for token, value in pairs for item in (next(remaining) if token == placeholder else [value])]


def _parts(turn: Turn, text: str, encoder: TextEncoder) -> list[str | None]:
    if turn.layout:
        return [None if part is None else encoder.protect(part) for part in turn.layout]
    return [*(None for _ in turn.images), text]
