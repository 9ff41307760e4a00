"""Reading chats in the transformers format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qavit_hf.processing.padding import as_list, is_many

_IMAGE_KEYS = ("image", "url", "path", "base64", "image_url")
_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Turn:
    """One message. Its images come before its text, unless they stand between passages of it."""

    role: str
    text: str
    images: tuple[Any, ...] = ()  # `None` for a placeholder, whose image is passed apart
    layout: tuple[str | None, ...] = ()  # where they do: the passages in order, with `None` for each image


@dataclass(frozen=True)
class Chat:
    """A conversation. Its last user turn is the question for each of its images.

    Attributes:
        prefill: Whether the model continues the last turn.
        reply: Whether a new assistant turn is opened.
    """

    turns: tuple[Turn, ...]
    prefill: bool = False
    reply: bool = True

    @classmethod
    def of_question(cls, question: Any, *images: Any) -> "Chat":
        return cls((Turn("user", question, images),))

    @classmethod
    def of_messages(
        cls,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
    ) -> "Chat":
        """By default a last turn by the assistant is continued, and any other is replied to."""
        if not isinstance(messages, list | tuple):
            raise ValueError(f"A chat is a list of messages, not {messages!r:.60}.")
        turns = tuple(_read_turn(message) for message in messages)
        if not any(turn.role == "user" for turn in turns):
            raise ValueError("The chat has no user turn, so it asks no question.")
        if not any(turn.images for turn in turns):
            raise ValueError("The chat has no image. Add {'type': 'image', 'image': ...} to a turn's content.")
        answered = turns[-1].role == "assistant"
        if continue_final_message and (add_generation_prompt or not answered):
            raise ValueError("`continue_final_message` needs a last turn by the assistant, and no generation prompt.")
        if continue_final_message is None:
            continue_final_message = answered and add_generation_prompt is None
        if continue_final_message and not (turns[-1].text.strip() or turns[-1].images):
            return cls(turns[:-1])
        prefill = bool(continue_final_message)
        return cls(turns, prefill, reply=not prefill and add_generation_prompt is not False)

    @property
    def question_turn(self) -> int:
        return max(index for index, turn in enumerate(self.turns) if turn.role == "user")

    @property
    def question(self) -> str:
        return self.turns[self.question_turn].text

    @property
    def images(self) -> list[Any]:
        return [image for turn in self.turns for image in turn.images]


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping) and "role" in value[0]


def pair_inputs(images: Any, text: Any) -> tuple[list[Any], list[Any]]:
    """Return the images and the questions. A single image or a single question is repeated for each of the other."""
    questions = as_list(text)
    images = [one[0] if isinstance(one, list | tuple) and len(one) == 1 else one for one in as_list(images)]
    if len(images) == 1:
        images *= len(questions)
    elif not is_many(text):
        questions *= len(images)
    return images, questions


def chats_of(images: Any, text: Any, brief: bool | Sequence[bool]) -> tuple[list[Chat], list[Any], list[bool]]:
    """Return a chat for each bare question in `text`, their images in order, and `brief` for each."""
    images, questions = pair_inputs(images, text)
    return [Chat.of_question(question, None) for question in questions], images, for_each(brief, questions)


def for_each(brief: bool | Sequence[bool], questions: Sequence[Any]) -> list[bool]:
    """`brief` for each question, given one value for all or one for each."""
    briefs = as_list(brief) if is_many(brief) else [brief] * len(questions)
    if len(briefs) != len(questions):
        raise ValueError(f"Got {len(briefs)} values of `brief` for {len(questions)} questions.")
    return [bool(short) for short in briefs]


def _read_turn(message: Any) -> Turn:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise ValueError(f"A chat's message needs a role, one of {', '.join(_ROLES)}: {message!r:.80}.")
    layout: list[str | None] = []
    images = []
    for part in read_parts(message.get("content")):
        if part["type"] != "text":
            images.append(read_image(part))
            layout.append(None)
        elif layout and layout[-1] is not None:
            layout[-1] += "\n" + part["text"]
        elif part["text"]:
            layout.append(part["text"])
    passages = [passage for passage in layout if passage is not None]
    return Turn(message["role"], "\n".join(passages), tuple(images), tuple(layout) if len(passages) > 1 else ())


def read_parts(content: Any) -> Sequence[Mapping[str, Any]]:
    """Return a message's `content` as a list of text and image parts. Raises a `ValueError` for anything else."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list | tuple):
        raise ValueError(f"A message's content must be text or a list of parts, not {content!r:.60}.")
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else part
        if not isinstance(part, Mapping) or kind not in ("text", "image", "image_url"):
            raise ValueError(f"A chat can hold parts whose 'type' is 'text' or 'image', not {kind!r:.60}.")
        if kind == "text" and not isinstance(part.get("text"), str):
            raise ValueError(f"A chat's text must be a string, not {part.get('text')!r}.")
    return content


def read_image(part: Mapping[str, Any]) -> Any:
    """Return the image of an image part, or `None` for a placeholder."""
    key = next((key for key in _IMAGE_KEYS if part.get(key) is not None), "")
    image = part.get(key)
    if key == "image_url" and isinstance(image, Mapping):
        return image.get("url")
    if key == "base64" and isinstance(image, str) and not image.startswith("data:"):
        return f"data:;base64,{image}"
    return image
