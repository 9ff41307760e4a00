"""Turn bare questions, chats and rendered prompts into `Prompt`s, according to a processor's settings."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any

from transformers.utils.chat_template_utils import _get_template_variables, render_jinja_template

from qavit_hf.processing.chat import Chat
from qavit_hf.processing.chat_format import remove_frame
from qavit_hf.processing.messages import Messages, map_strings
from qavit_hf.processing.padding import flatten_options
from qavit_hf.processing.rendering import Prompt, render
from qavit_hf.processing.tokenization import TextEncoder, pieces, stripped

if TYPE_CHECKING:
    from qavit_hf.processing.processor import QAViTProcessor

_MULTI_TURN_ERROR = (
    "This chat has several answers after an image. The tower reads the last question, so training on the chat would "
    "leak that question into the earlier answers. Split it into one prompt-completion row for each answer, with the "
    "earlier turns in `prompt`. If only the last answer is scored, pass the rendered chat as `text`, with `question=`."
)


def list_template_options(*templates: str | Mapping[str, str] | None) -> set[str]:
    """Return the keyword arguments of `apply_chat_template` that go to these templates instead of the tokenizer."""
    groups = (template.values() if isinstance(template, Mapping) else [template] for template in templates)
    sources = (source for group in groups for source in group if source)
    return {"chat_template", "tools", "documents"}.union(*map(_get_template_variables, sources))


class TextKind(Enum):
    """What a call's options say about a `text` that has no markers of the chat template."""

    QUESTION = auto()
    PREFORMATTED = auto()  # may contain an answer if it has an image placeholder
    PROMPT = auto()  # a completion follows it, so it contains no answer
    DOCUMENT = auto()  # a whole training sequence, answer included

    @classmethod
    def from_options(cls, options: Mapping[str, Any], is_encoder_decoder: bool) -> "TextKind":
        """TRL's collators set `add_special_tokens=False`, and pad prompts on the left and documents on the right."""
        options = flatten_options(options)
        if options.get("add_special_tokens") is not False:
            return cls.QUESTION
        side = None if is_encoder_decoder else options.get("padding_side")
        return cls.PROMPT if side == "left" else cls.DOCUMENT if side == "right" else cls.PREFORMATTED


class PromptBuilder:
    """Builds the prompts of one call to `processor`, whose language model's text goes through `encoder`."""

    def __init__(self, processor: "QAViTProcessor", encoder: TextEncoder) -> None:
        self._processor, self._encoder = processor, encoder
        self._image_token = processor.host_spec.image_token(processor.host_processor)

    def build_from_chat(self, chat: Chat, brief: bool) -> Prompt:
        processor = self._processor
        for index, turn in enumerate(chat.turns):
            if index != chat.question_turn:
                self._check_turn(turn.role, turn.text, processor.context_length)
        question = processor.check_question(chat.question, brief)
        frame = processor.prompt if brief else "{question}"
        render_text = partial(render, processor.host_spec, processor.host_processor, chat, question, frame)
        return Prompt(render_text, question, len(chat.images), frame.startswith("{question}"))

    def build_from_messages(
        self, messages: Messages, brief: bool, template_options: Mapping[str, Any], *, sanitize: bool, check: bool
    ) -> Prompt:
        """Build the prompt that the host's `apply_chat_template` renders with `template_options`.

        Args:
            sanitize: Whether control tokens in the messages stay text.
            check: Whether the prompt will be tokenized, so that its turns must be representable.
        """
        processor, index = self._processor, messages.question_index
        question = messages.get_text(index)
        is_checked = bool(question) and (brief or (check and bool(messages.images)))
        if is_checked:
            question = processor.check_question(question, brief)
        if check:
            is_open = template_options["add_generation_prompt"] or template_options["continue_final_message"]
            if messages.turns[-1]["role"] == "assistant" and not is_open and messages.has_answer_before_question:
                raise ValueError(_MULTI_TURN_ERROR)
            for turn_index, turn in enumerate(messages.turns):
                if turn_index != index or not is_checked:
                    self._check_turn(turn["role"], messages.get_text(turn_index), sys.maxsize)
        before, _, after = (processor.prompt if brief else "{question}").partition("{question}")
        protect = self._encoder.protect if sanitize else str
        options = dict(template_options)
        options |= {name: map_strings(options[name], protect) for name in ("tools", "documents") if name in options}

        def get_turns(cues: str) -> list[dict[str, Any]]:
            turns = messages.frame_question(cues + before, after.replace("{question}", question), question * brief)
            return map_strings(turns, protect)

        def render_text(encoder: TextEncoder, cues: str) -> str:
            return processor.host_processor.apply_chat_template(get_turns(cues), tokenize=False, **options)

        def find_assistant_spans(cues: str) -> list[tuple[int, int]]:
            templates = processor.chat_template if isinstance(processor.chat_template, dict) else {}
            name = options.get("chat_template") or ("default" if templates else processor.chat_template)
            arguments = processor.tokenizer.special_tokens_map | options | {"chat_template": templates.get(name, name)}
            return render_jinja_template([get_turns(cues)], return_assistant_tokens_mask=True, **arguments)[1][0]

        return Prompt(render_text, question, len(messages.images), not before, True, False, find_assistant_spans)

    def build_from_texts(
        self, texts: Sequence[Any], briefs: Sequence[bool], questions: Sequence[Any], kind: TextKind
    ) -> list[Prompt]:
        """Build a prompt for each text, which is either rendered already or a bare question about one image.

        Args:
            questions: For each text, the tower's question, which marks the text as rendered; or `None`.
            kind: What a text without the chat template's markers is.
        """
        prompts = []
        for text, brief, question in zip(texts, briefs, questions, strict=True):
            if (prompt := self._parse_rendered(text, question, kind)) is None:
                text, brief = self._remove_host_frame(text, brief)
                self._check_bare_question(text, kind)
                prompt = self.build_from_chat(Chat.of_question(text, None), brief)
            prompts.append(prompt)
        return prompts

    def build_from_plain_text(self, text: str) -> Prompt:
        """Build the prompt of a text-only row, which gets no template."""
        return Prompt(lambda encoder, cues: text, "", 0, is_preformatted=True)

    def is_rendered(self, text: Any, kind: TextKind) -> bool:
        """Whether `text` is a complete prompt with its own image placeholders."""
        return self._find_last_user_turn(text) is not None or (kind is TextKind.PROMPT and self._has_placeholder(text))

    def _has_placeholder(self, text: Any) -> bool:
        return isinstance(text, str) and self._image_token is not None and self._image_token in text

    def _find_last_user_turn(self, text: Any) -> tuple[int, int] | None:
        chat_format = self._processor.get_chat_format() if isinstance(text, str) else None
        return chat_format.find_last_user_turn(text, self._has_placeholder(text)) if chat_format else None

    def _parse_rendered(self, text: Any, question: Any, kind: TextKind) -> Prompt | None:
        if question is None and not self.is_rendered(text, kind):
            return None
        span, chat_format = self._find_last_user_turn(text), self._processor.get_chat_format()
        stripped(text, "prompt")
        passages = self._encoder.find_passages(text, *(span or (0, len(text))))
        image_count = text.count(self._image_token) if self._image_token else 0
        if not image_count and self._processor.chat_template is None:
            # Such a host puts its one image in front of the text.
            image_count = 1
        is_image_only = False
        if question is None and image_count and self._image_token and span and chat_format:
            history = text[text.index(self._image_token) : span[0]]
            if chat_format.ends_with_answer(text, span[1]) and any(one in history for one in chat_format.separators):
                raise ValueError(_MULTI_TURN_ERROR)
            is_image_only = not passages and text[span[1] :].strip() in ("", chat_format.footer.strip())
        if question is not None:
            question = self._processor.check_question(question, brief=False)
        elif question := "\n".join("".join(pieces(text[start:end])) for start, end in passages) if image_count else "":
            bare = remove_frame(question, self._processor.prompt, "{question}")
            question = self._processor.check_question(bare or question, brief=bare is not None)
        cue_index = passages[0][0] if passages else span[1] if span else len(text)

        def render_text(encoder: TextEncoder, cues: str) -> str:
            if encoder is not self._encoder:
                return encoder.protect("".join(pieces(text)))
            return text[:cue_index] + encoder.protect(cues) + text[cue_index:]

        return Prompt(render_text, question, image_count, is_preformatted=True, is_image_only=is_image_only)

    def _remove_host_frame(self, text: Any, brief: bool) -> tuple[Any, bool]:
        """Recover the question from what `apply_chat_template` returns for a host without a chat template."""
        processor = self._processor
        if processor.chat_template is not None or not isinstance(text, str):
            return text, brief
        for prompt, is_brief in ((processor.prompt, True), ("{question}", False)):
            frame = processor.host_spec.template.replace("{text}", prompt)
            if frame != "{question}" and (question := remove_frame(text, frame, "{question}")):
                return question, is_brief
        return text, brief

    def _check_bare_question(self, text: Any, kind: TextKind) -> None:
        remedy = "If `text` is a complete prompt, pass the tower's question with it as `question=`."
        if kind is TextKind.DOCUMENT or (kind is TextKind.PREFORMATTED and self._has_placeholder(text)):
            raise ValueError(
                f"`text` {text!r:.60} has no user turn of the chat template, so its question cannot be separated from "
                f"its answer. With TRL, use `prompt` and `completion` columns, or `messages`. {remedy}"
            )
        if self._has_placeholder(text):
            warnings.warn(f"{self._image_token} in a bare question is read as plain text. {remedy}", stacklevel=5)

    def _check_turn(self, role: str, text: str, limit: int) -> None:
        if text.strip():
            name = f"{role} turn"
            self._encoder.check(
                stripped(text, name), name, limit, "context_tokens", self._processor.allow_unknown_tokens
            )
