"""The `image-text-to-text` pipeline for question-aware models."""

import itertools
from dataclasses import replace
from typing import Any

from transformers import ImageTextToTextPipeline, PreTrainedModel

from qavit_hf.cue_vqa.configuration import CueVQAConfig
from qavit_hf.inference.requests import Request, Result
from qavit_hf.model.configuration import QAViTConfig
from qavit_hf.model.generation import Answer
from qavit_hf.pipelines.base import Parameters, PredictorPipeline
from qavit_hf.pipelines.inputs import Row, Rows, read_pairs, read_rows
from qavit_hf.processing.chat import Chat, is_chat
from qavit_hf.processing.padding import as_list
from qavit_hf.processing.tokenization import TextEncoder

# `Chat.of_messages` requires an image, so this turn is prepended for parsing and then removed.
_PLACEHOLDER_TURN = {"role": "system", "content": [{"type": "image"}]}


class QuestionAwareImageTextPipeline(PredictorPipeline, ImageTextToTextPipeline):
    """Continues chats. It is the task's registered class, and constructs the stock pipeline for any other model."""

    def __new__(cls, model: PreTrainedModel | None = None, *args: Any, **kwargs: Any) -> Any:
        if model is None or isinstance(model.config, QAViTConfig):
            return super().__new__(cls)
        if isinstance(model.config, CueVQAConfig):
            raise ValueError("A cue model does not generate text. Use the visual-question-answering pipeline.")
        return ImageTextToTextPipeline(model, *args, **kwargs)

    def _sanitize_parameters(  # type: ignore[override]
        self,
        return_full_text: bool | None = None,
        return_tensors: bool | None = None,
        return_text: bool | None = None,
        return_type: Any = None,
        continue_final_message: bool | None = None,
        clean_up_tokenization_spaces: bool | None = None,
        skip_special_tokens: bool | None = None,
        **kwargs: Any,
    ) -> Parameters:
        if "stop_sequence" in kwargs:
            kwargs["stop_strings"] = kwargs.pop("stop_sequence")
        if "top_k" in kwargs:
            kwargs["generate_kwargs"] = {"top_k": kwargs.pop("top_k"), **(kwargs.get("generate_kwargs") or {})}
        if return_type is not None:
            return_full_text, return_tensors = return_type.name == "FULL_TEXT", return_type.name == "TENSORS"
        output_options = {
            "full_text": return_full_text,
            "tensors": return_tensors if return_text is None else not return_text,
            "continue_final_message": continue_final_message,
            "clean_up_tokenization_spaces": clean_up_tokenization_spaces,
            "skip_special_tokens": skip_special_tokens,
        }
        explicit = {name: value for name, value in output_options.items() if value is not None}
        return {}, super()._sanitize_parameters(**kwargs)[1], explicit

    def __call__(self, images: Any = None, text: Any = None, *, batch_size: int | None = None, **kwargs: Any) -> Any:
        """Answer a chat, or plain `text` about `images`, or several of either.

        `generated_text` is the chat with the answer added or, for plain text, the answer alone. `return_full_text`
        chooses for both. `brief` is true by default only if the model was trained with the short-answer instruction.
        """
        brief = self.processor.trained_with_prompt or bool(getattr(self.model.config, "converted", False))
        options = {"brief": brief} | self._merge_options(kwargs)
        output_options = self._postprocess_params | self._sanitize_parameters(**kwargs)[2]
        prefill = output_options.pop("continue_final_message", None)
        is_paired = images is not None and text is not None
        image_count = len(images) if isinstance(images, list | tuple) else 1
        if is_chat(text) or (isinstance(text, str) and (images is None or text.count("<image>") == image_count > 1)):
            rows = Rows([Row(text, images)], "one")
        elif is_paired:
            rows = read_pairs(images, text, options["timeout"])
        else:
            rows = read_rows(text if images is None else images, "text")
        requests = self.preprocess(rows, lambda row: _read_chat(row, prefill), options)
        results = self._forward(requests, batch_size, options["timeout"])
        records = (self.postprocess(result, **output_options) for result in results)
        # The stock pipeline takes a list of images with their texts as one input, and so returns one flat list.
        is_flat = is_paired and rows.container == "list"
        return list(itertools.chain(*records)) if is_flat else rows.collect_results(records)

    def postprocess(self, result: Result, **output_options: Any) -> list[dict[str, Any]]:
        return [self._format_answer(result.request, answer, **output_options) for answer in result.answers]

    def _format_answer(
        self, request: Request, answer: Answer, full_text: bool | None = None, tensors: bool = False, **decoding: bool
    ) -> dict[str, Any]:
        prompt, chat, token_ids = request.tag, request.chat, list(answer.token_ids)
        if tensors:
            return {"input_text": prompt, "generated_token_ids": token_ids}
        generated: Any = answer.text
        decode_options = {"skip_special_tokens": True} | decoding
        if chat.prefill:
            prefix = chat.turns[-1].text
            generated = TextEncoder(self.tokenizer).continuation(prefix, token_ids, **decode_options).rstrip()
            generated = generated if full_text is False else prefix + generated
        elif decoding:
            generated = self.processor.decode(token_ids, **decode_options).strip()
        if isinstance(prompt, str):
            generated = f"{prompt} {generated}" if full_text else generated
        elif full_text is not False:
            generated = [*prompt[: len(chat.turns) - chat.prefill], {"role": "assistant", "content": generated}]
        return {"input_text": prompt, "generated_text": generated}


def _read_chat(row: Row, continue_final_message: bool | None) -> Chat:
    question = row.question
    if is_chat(question):
        if row.image is not None:
            raise ValueError("Put a chat's images in its turns, as {'type': 'image', 'image': ...}, not in `images`.")
        chat = Chat.of_messages([_PLACEHOLDER_TURN, *question], continue_final_message=continue_final_message)
        return replace(chat, turns=chat.turns[1:])
    images = as_list(row.image) or [None]
    if not isinstance(question, str):
        return Chat.of_question(question, *images)
    # The stock pipeline has its users mark each image's position in plain text.
    if len(images) > 1 and len(passages := question.split("<image>")) == len(images) + 1:
        content = [{"type": "text", "text": passages[0].strip()}]
        for image, passage in zip(images, passages[1:], strict=True):
            content += [{"type": "image", "image": image}, {"type": "text", "text": passage.strip()}]
        return Chat.of_messages([{"role": "user", "content": content}])
    return Chat.of_question(question.lstrip().removeprefix("<image>"), *images)
