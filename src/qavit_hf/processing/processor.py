"""The processor: the host's own inputs, plus the tower's question for each image."""

import copy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoImageProcessor, AutoTokenizer, BatchFeature

from qavit_hf.checkpoints.options import HUB_OPTIONS, hub_options
from qavit_hf.checkpoints.pretrained import LOADING_OPTIONS
from qavit_hf.hosts import Host, get_host
from qavit_hf.images import image_key, load_image, prefetch_images
from qavit_hf.integrations.trl import QuestionLookup, QuestionRegistry
from qavit_hf.processing.base import BaseProcessor
from qavit_hf.processing.chat import Chat, for_each, is_chat, pair_inputs
from qavit_hf.processing.chat_format import ChatFormat
from qavit_hf.processing.host_options import (
    derive_tiling_settings,
    replace_image_options,
    select_image_options,
    set_host_attributes,
)
from qavit_hf.processing.messages import Messages
from qavit_hf.processing.padding import Padding, as_list, flatten_options, is_many, join_images, padded
from qavit_hf.processing.prompt_builder import PromptBuilder, TextKind, list_template_options
from qavit_hf.processing.rendering import Prompt
from qavit_hf.processing.settings import SETTINGS, ProcessorSettings, with_tiling
from qavit_hf.processing.token_rows import RowEncoder
from qavit_hf.processing.tokenization import CLEANUPS, SEAM, TextEncoder, pieces, stripped

_TYPE_ID_NAMES = ("token_type_ids", "mm_token_type_ids")
# Callers pass one set of options to the model and to its processor.
_LOADER_OPTIONS = (*HUB_OPTIONS, *LOADING_OPTIONS, "torch_dtype", "trust_remote_code", "code_revision")
_QUESTION_TOKENIZER = "question_tokenizer"


class QAViTProcessor(BaseProcessor):
    """Wraps the host's own processor. `retrofit` and `assemble` make one; see `ProcessorSettings` for its settings.

    Args:
        host_type: The host's `model_type`.
        encoder_decoder: Whether answers go to a decoder of their own, or follow the prompt.
        stop_token_id: The token that ends an answer.
        question_tokenizer: The tokenizer of a separate question encoder.
        context_tokens: How many positions the language model has; by default the tokenizer's `model_max_length`.

    Attributes:
        trained_with_prompt: Whether the model was trained with `prompt` around its questions, so that the
            `image-text-to-text` pipeline adds it. `QAViTCollator` sets it.
    """

    settings_class = ProcessorSettings
    generative = True
    prompt: str
    # From `from_pretrained`, for direct calls. The pipelines and the trainer always pad a decoder's rows on the left.
    _padding_side: str | None = None
    _chat_format: tuple[Any, ChatFormat | None] = (None, None)

    def __init__(
        self,
        host_processor: Any,
        host_type: str,
        encoder_decoder: bool,
        stop_token_id: int,
        question_tokenizer: Any = None,
        context_tokens: int | None = None,
        cue_extractor: Any = None,
        **settings: Any,
    ) -> None:
        self.host_processor = host_processor
        super().__init__(host_processor.image_processor, host_processor.tokenizer, chat_template=self.chat_template)
        self.host_type = host_type
        self.encoder_decoder = encoder_decoder
        self.stop_token_id = stop_token_id
        self.question_tokenizer = question_tokenizer
        self.context_tokens = context_tokens
        self.cue_extractor = cue_extractor
        self.trained_with_prompt = False
        self.update(**settings)
        self._text = TextEncoder(self.tokenizer, [self.host_spec.image_token(host_processor)])
        self._question_text = self._text if question_tokenizer is None else TextEncoder(question_tokenizer)
        self._other_texts = {name: TextEncoder(t) for name, t in self.host_spec.text_tokenizers(host_processor).items()}
        self._question_registry = QuestionRegistry()
        self._type_id_names = [name for name in host_processor(text=["a"]) if name.endswith("token_type_ids")]

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["image_processor", "tokenizer"]

    @property
    def host_spec(self) -> Host:
        return get_host(self.host_type)

    @property
    def chat_template(self) -> Any:
        """The host processor's own, which is the one that is applied and saved."""
        return getattr(self.host_processor, "chat_template", None)

    @chat_template.setter
    def chat_template(self, template: Any) -> None:
        self.host_processor.chat_template = template

    @property
    def model_input_names(self) -> list[str]:
        question = ["question_input_ids", "question_attention_mask"]
        text = ["input_ids", "attention_mask", *self._type_id_names]
        return [*text, "pixel_values", *self.host_spec.extra_inputs, *question]

    @property
    def context_length(self) -> int:
        """The most tokens in a row. T5's relative positions impose no limit."""
        return self.context_tokens or (sys.maxsize if self.encoder_decoder else self.tokenizer.model_max_length)

    @property
    def max_tiles(self) -> int | None:
        """The setting, or 1 while `image_processor.do_image_splitting` is off."""
        return 1 if self._is_splitting_disabled() else self.__dict__.get("max_tiles")

    @max_tiles.setter
    def max_tiles(self, max_tiles: int | None) -> None:
        self.update(max_tiles=max_tiles)

    def update(self, **settings: Any) -> None:
        super().update(**settings)
        if settings.get("max_tiles", 1) != 1 and self._is_splitting_disabled():
            self._set_image_options({"do_image_splitting": True}, derive_tiling=False)

    def get_chat_format(self) -> ChatFormat | None:
        """Return the markers of the current chat template, or `None` if there is none."""
        if self._chat_format[0] != self.chat_template:
            render, bos_token = self.host_processor.apply_chat_template, self.tokenizer.bos_token
            self._chat_format = self.chat_template, self.chat_template and ChatFormat.from_template(render, bos_token)
        return self._chat_format[1]

    def _is_splitting_disabled(self) -> bool:
        return self.host_spec.tiled and not self.image_processor.do_image_splitting

    def _set_image_options(self, options: Mapping[str, Any], derive_tiling: bool = True) -> None:
        max_tiles = self.max_tiles
        self.host_processor = replace_image_options(self.host_processor, options)
        self.image_processor = self.host_processor.image_processor
        if derive_tiling and options and self.host_spec.tiled:
            self.update(**derive_tiling_settings(options, max_tiles, self.image_processor.do_image_splitting))

    def _complete(self, settings: ProcessorSettings) -> None:
        settings.prompt = self.host_spec.prompt if settings.prompt is None else settings.prompt
        if settings.max_tiles not in (None, 1) and not self.host_spec.tiled:
            raise ValueError(f"A {self.host_type} host does not cut images into tiles, so max_tiles does not apply.")

    def check_question(self, question: Any, brief: bool = True) -> str:
        """The question as the model gets it. Raises a `ValueError` if it is empty, too long or unrepresentable."""
        question = stripped(question, "question")
        if self.question_cleanup and brief:
            question = stripped(CLEANUPS[self.question_cleanup](question), "question")
        for text in {self._text, self._question_text, *self._other_texts.values()}:
            text.check(question, "question", self.max_question_tokens, "max_question_tokens", self.allow_unknown_tokens)
        return question

    def check_answer(self, answer: Any) -> int:
        """A training answer's length in tokens. Raises a `ValueError` as `check_question` does."""
        answer = stripped(answer, "answer")
        return self._text.check(
            answer, "answer", self.max_answer_tokens, "max_answer_tokens", self.allow_unknown_tokens
        )

    def __call__(
        self,
        images: Any = None,
        text: Any = None,
        answers: Any = None,
        *,
        question: str | Sequence[str] | None = None,
        cues: Any = None,
        brief: bool | Sequence[bool] = True,
        return_tensors: str | None = "pt",
        **options: Any,
    ) -> BatchFeature:
        """Prepare a batch. The arguments not listed here are those of `BaseProcessor.__call__`.

        Args:
            text: Bare questions, which get the host's prompt; or prompts in the chat template's format, whose last
                user turn is the question. Without `images`, any text, which is only tokenized.
            question: The tower's question for each text. It marks `text` as complete prompts in any format.
            options: The tokenizer's padding and truncation options, and the image processor's options.
        """
        kind = TextKind.from_options(options, self.encoder_decoder) if answers is None else TextKind.QUESTION
        processor, options = self._apply_call_options(options)
        return_tensors = options.pop("return_tensors", return_tensors)
        builder = PromptBuilder(processor, self._text)
        groups = [] if images is None else [as_list(group) for group in as_list(images)]
        has_no_images = images is None or (bool(groups) and not any(groups))
        texts = as_list(text)
        if has_no_images and answers is None and text is not None:
            if not any(isinstance(one, str) and SEAM in one for one in texts):
                defaults = {"padding": return_tensors is not None}
                return processor.host_processor(text=texts, return_tensors=return_tensors, **defaults | options)
            # Only `TextEncoder` reads the marker of a control token that a message spelled.
            prompts, images = list(map(builder.build_from_plain_text, texts)), []
            options = {"padding_side": self.tokenizer.padding_side} | options
        elif text is None and answers is None and not has_no_images:
            views = processor._process_images([image for group in groups for image in group])
            return BatchFeature(self._join_views(views), tensor_type=return_tensors)
        else:
            if question is not None or any(builder.is_rendered(one, kind) for one in texts):
                images = [image for group in groups for image in group]
            else:
                images, texts = pair_inputs(images, text)
            questions = as_list(question) if is_many(question) else [question] * len(texts)
            if len(questions) != len(texts):
                raise ValueError(f"Got {len(questions)} values of `question` for {len(texts)} texts.")
            prompts = builder.build_from_texts(texts, for_each(brief, texts), questions, kind)
        if answers is not None:
            # Beside a single question, a list holds its annotators' answers.
            answers = as_list(answers) if is_many(text) or len(prompts) > 1 else [answers]
        return processor._encode_prompts(prompts, images, answers, cues, return_tensors, options)

    def apply_chat_template(
        self,
        conversation: Any,
        tokenize: bool = False,
        return_dict: bool = True,
        return_tensors: str | None = "pt",
        add_generation_prompt: bool | None = None,
        brief: bool | None = None,
        continue_final_message: bool | str | None = None,
        cues: Any = None,
        *,
        return_assistant_tokens_mask: bool = False,
        sanitize_control_tokens: bool | None = None,
        **options: Any,
    ) -> Any:
        """Render a chat or a list of chats as the host's processor does; with `tokenize`, return the model's inputs.

        Args:
            add_generation_prompt: By default, true for a chat that has an image and ends in a user's text.
            brief: Whether to put the `prompt` setting around the last user turn. By default, true only for a host
                without a chat template.
            cues: As in `__call__`. They are added to the tensors alone.
            sanitize_control_tokens: Unless `False`, a control token that a message spells stays text. In a returned
                string, an invisible marker inside it tells `__call__` so.
            options: `chat_template`, `tools`, `documents`, the template's variables, and the options of `__call__`.
        """
        if cues is not None and not tokenize:
            raise ValueError("Give `cues` with `tokenize=True`, or in the call that takes this prompt as `text`.")
        is_batched = is_many(conversation) and not is_chat(conversation)
        conversations = as_list(conversation) if is_batched else [conversation]
        template = options.get("chat_template") or self.chat_template
        names = list_template_options(template, self.chat_template)
        template_options = flatten_options({name: options.pop(name) for name in names & options.keys()})
        processor, options = self._apply_call_options(options)
        builder = PromptBuilder(processor, self._text)
        prompts, images = [], []
        for turns in conversations:
            if template is None:
                chat = Chat.of_messages(turns, add_generation_prompt, bool(continue_final_message))
                prompts.append(builder.build_from_chat(chat, brief is not False))
                images += chat.images
                continue
            messages = Messages.parse(turns)
            has_question = messages.turns[-1]["role"] == "user" and bool(messages.get_text(-1))
            awaits_reply = bool(messages.images) and has_question and not continue_final_message
            ending = {
                "add_generation_prompt": awaits_reply if add_generation_prompt is None else add_generation_prompt,
                "continue_final_message": continue_final_message or False,
            }
            flags = {"sanitize": sanitize_control_tokens is not False, "check": tokenize}
            prompts.append(builder.build_from_messages(messages, bool(brief), template_options | ending, **flags))
            images += messages.images
        if tokenize:
            return_tensors = options.pop("return_tensors", return_tensors)
            arguments = (prompts, images, None, cues, return_tensors, options, return_assistant_tokens_mask)
            batch = processor._encode_prompts(*arguments)
            return batch if return_dict else batch["input_ids"]
        texts = [prompt.render(self._text, "") for prompt in prompts]
        if template is None:
            # `__call__` recovers the bare question from these, and protects it again.
            texts = ["".join(pieces(text)) for text in texts]
        return texts if is_batched else texts[0]

    def encode_chats(
        self,
        chats: Sequence[Chat],
        images: Sequence[Any] | None = None,
        answers: Any = None,
        brief: bool | Sequence[bool] = True,
        return_tensors: str | None = "pt",
        *,
        cues: Any = None,
        **padding: Any,
    ) -> BatchFeature:
        """The tensors for `chats`, whose images may be given apart, in order. See `__call__` for the rest."""
        builder = PromptBuilder(self, self._text)
        prompts = [builder.build_from_chat(*pair) for pair in zip(chats, for_each(brief, chats), strict=True)]
        images = [image for chat in chats for image in chat.images] if images is None else images
        return self._encode_prompts(prompts, images, answers, cues, return_tensors, padding)

    def _apply_call_options(self, options: Mapping[str, Any]) -> tuple["QAViTProcessor", dict[str, Any]]:
        """Return the processor that has a call's image and token type options, and the remaining options."""
        options = flatten_options({"padding_side": self._padding_side} | dict(options))
        image_options = select_image_options(self.host_processor, options)
        flags = {name: options[f"return_{name}"] for name in _TYPE_ID_NAMES if f"return_{name}" in options}
        if not (image_options or flags):
            return self, options
        processor = copy.copy(self)
        processor._set_image_options(image_options)
        if "mm_token_type_ids" in flags:
            processor.host_processor.return_mm_token_type_ids = flags["mm_token_type_ids"]
        processor._type_id_names = [
            name for name, flag in (dict.fromkeys(self._type_id_names, True) | flags).items() if flag
        ]
        consumed = {*image_options, *(f"return_{name}" for name in flags)}
        return processor, {name: value for name, value in options.items() if name not in consumed}

    def _encode_prompts(
        self,
        prompts: Sequence[Prompt],
        images: Sequence[Any],
        answers: Any,
        cues: Any,
        return_tensors: str | None,
        options: Mapping[str, Any],
        return_assistant_masks: bool = False,
    ) -> BatchFeature:
        questions = [prompt.question for prompt in prompts for _ in range(prompt.image_count)]
        if questions and not images:
            raise ValueError("An image is missing: every question needs one.")
        if not prompts or len(images) != len(questions):
            raise ValueError(f"Got {len(images)} images for {len(questions)} questions. Give one each, or one for all.")
        encoder = RowEncoder(self, self._text, Padding.of(options), self._type_id_names, return_assistant_masks)
        encodings = [encoder.tokenize(prompt) for prompt in prompts]
        views = self._process_images(images)
        data: dict[str, Any] = self._join_views(views) if views else {}
        if any(questions):
            data |= self._question_tensors(questions)
        for prefix, other in self._other_texts.items():
            ids = [other.encode(prompt.render(other, ""), framed=True) for prompt in prompts]
            data |= padded(prefix, ids, other.tokenizer)
        remaining = iter(zip(views, self.find_cues(images, cues) if views else (), strict=True))
        rows = [
            encoder.build_row(prompt, ids, [next(remaining) for _ in range(prompt.image_count)])
            for prompt, ids in zip(prompts, encodings, strict=True)
        ]
        if answers is not None:
            rows, targets = encoder.add_answers(rows, answers)
            if "answer_index" in targets and any(prompt.image_count != 1 for prompt in prompts):
                raise ValueError("A batch that has a chat about several images takes one answer for each chat.")
            data |= targets
        batch = BatchFeature(data | encoder.collate(rows, as_lists=return_tensors is None), tensor_type=return_tensors)
        if return_tensors is None and answers is None:
            for prompt, row in zip(prompts, rows, strict=True):
                if prompt.image_count:
                    self._question_registry.add_prompt(row["input_ids"], prompt.question)
        elif return_tensors == "pt" and all(prompt.is_image_only for prompt in prompts):
            batch["question_lookup"] = QuestionLookup(
                self._question_registry,
                self._question_tensors,
                self.tokenizer.convert_tokens_to_ids(self.host_spec.image_token(self.host_processor)),
                batch["input_ids"],
                [prompt.image_count for prompt in prompts],
            )
        return batch

    def _join_views(self, views: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        names = [name for name in ("pixel_values", *self.host_spec.extra_inputs) if name in views[0]]
        return {name: join_images([view[name] for view in views]) for name in names}

    def encode_questions(self, questions: str | Sequence[str], brief: bool = True) -> dict[str, Tensor]:
        """The tower's `question_input_ids` and `question_attention_mask`, a row for each question.

        Each is checked and cleaned as by `check_question`. The model takes one row for each image.
        """
        return self._question_tensors([self.check_question(question, brief) for question in as_list(questions)])

    def _question_tensors(self, questions: Sequence[str]) -> dict[str, Tensor]:
        encoder = self._question_text
        ids = [encoder.encode(encoder.protect(text), framed=True) if text else [] for text in questions]
        return padded("question_", ids, encoder.tokenizer)

    def _process_images(self, images: Sequence[Any]) -> list[dict[str, Tensor]]:
        """Each image's tensors. Equal sources are decoded once."""
        if any(image is None for image in images):
            raise ValueError("An image is missing: every question needs one.")
        keys = [image_key(image) for image in images]
        distinct: dict[Any, Any] = {}
        for key, image in zip(keys, images, strict=True):
            distinct.setdefault(key, image)
        views = {
            key: self.host_spec.process_image(self.host_processor, load_image(image), self.max_tiles, self.upscale)
            for key, image in zip(distinct, prefetch_images(distinct.values()), strict=True)
        }
        return [views[key] for key in keys]

    def _own_config(self) -> dict[str, Any]:
        return {
            "host_type": self.host_type,
            "host_processor_class": type(self.host_processor).__name__,
            "image_backend": self.image_processor.backend,
            "encoder_decoder": self.encoder_decoder,
            "stop_token_id": self.stop_token_id,
            "has_question_tokenizer": self.question_tokenizer is not None,
            "context_tokens": self.context_tokens,
            "trained_with_prompt": self.trained_with_prompt,
        }

    def to_dict(self) -> dict[str, Any]:
        return self.host_processor.to_dict() | super().to_dict()

    def _save_parts(self, folder: Path) -> None:
        self.host_processor.save_pretrained(str(folder))
        if self.question_tokenizer is not None:
            self.question_tokenizer.save_pretrained(folder / _QUESTION_TOKENIZER)

    @classmethod
    def from_pretrained(cls, name: Any, **kwargs: Any) -> "QAViTProcessor":
        """Load a saved processor.

        Args:
            kwargs: Hub options; overrides of any setting; and the options of the host's image processor, tokenizer
                and processor, such as `size`, `padding_side` or `chat_template`. Any other raises a `TypeError`.
        """
        hub = hub_options(kwargs)
        saved = cls._read_saved(name, hub)
        host = get_host(saved["host_type"]).load_processor(str(name), saved.pop("host_processor_class"), **hub)
        options = {key: value for key, value in kwargs.items() if key not in _LOADER_OPTIONS and key[0] != "_"}
        backend = {True: "torchvision", False: "pil", None: None}[options.pop("use_fast", None)]
        backend, saved_backend = options.pop("backend", backend), saved.pop("image_backend")
        # transformers takes torchvision wherever it is installed, and that resizes a little differently.
        if (backend := backend or (saved_backend if saved_backend == "pil" else None)) not in (
            None,
            host.image_processor.backend,
        ):
            host.image_processor = AutoImageProcessor.from_pretrained(name, backend=backend, **hub)
        if saved.pop("has_question_tokenizer"):
            directory = Path(hub.pop("subfolder", ""), _QUESTION_TOKENIZER).as_posix()
            saved["question_tokenizer"] = AutoTokenizer.from_pretrained(name, subfolder=directory, **hub)
        settings = {key: options.pop(key) for key in SETTINGS if key in options}
        image_options = select_image_options(host, options)
        if image_options.get("do_image_splitting") is False and settings.get("max_tiles", 1) != 1:
            raise ValueError(
                f"do_image_splitting=False contradicts max_tiles={settings['max_tiles']}. Give one of them."
            )
        unknown = set_host_attributes(host, {key: options[key] for key in options.keys() - image_options.keys()})
        # A pipeline passes all of its `model_kwargs` here.
        if unknown and "_from_pipeline" not in kwargs:
            raise TypeError(
                f"Unknown processor option {min(unknown)!r}. The options are those of {type(host).__name__}, and "
                f"the settings {', '.join(SETTINGS)}."
            )
        # Release 0.1 did not save this entry, and always added the prompt.
        trained_with_prompt = saved.pop("trained_with_prompt", True)
        processor = cls(host, **saved)
        processor.trained_with_prompt = trained_with_prompt
        processor._padding_side = options.get("padding_side")
        if image_options:
            processor._set_image_options(image_options)
        processor.update(**with_tiling(settings))
        return processor
