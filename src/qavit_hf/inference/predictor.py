"""The prediction loop. The pipelines, evaluation, lmms-eval and the heat maps are adapters over it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from transformers import PreTrainedModel

from qavit_hf.fusion.trunk import TrunkCache
from qavit_hf.images import TIMEOUT, is_url, load_image, snapshot
from qavit_hf.inference.batching import Batch, batch_by_image, batch_in_order, check_batch_size, prefetch_batches
from qavit_hf.inference.requests import Likelihood, Request, Result
from qavit_hf.loss import IGNORE, align, answer_losses
from qavit_hf.model.generation import check_top_k
from qavit_hf.processing.base import BaseProcessor


class Predictor:
    """Answers requests in batches with a question-aware model or a cue model, which it sets to eval mode.

    It decodes the next images while the model runs, and caches the trunk's outputs between calls. Results are computed
    as they are read. Several threads may share one predictor.

    ```python
    requests = [Request(Chat.of_question("What does the sign say?", "street.jpg"))]
    for result in Predictor(model, processor).predict(requests):
        print(result.answers[0].text)
    ```
    """

    def __init__(self, model: PreTrainedModel, processor: BaseProcessor) -> None:
        self.model, self.processor = model, processor
        self._trunk_cache = TrunkCache(0)
        if processor.extracts:
            processor.cue_extractor.follow(model.device)

    def predict(
        self,
        requests: Iterable[Request],
        batch_size: int | None = None,
        *,
        group_by_image: bool = False,
        timeout: float = TIMEOUT,
    ) -> Iterator[Result]:
        """Return an iterator over the result of each request.

        Args:
            requests: A sequence is validated at once. Any other iterable is read one batch at a time.
            batch_size: By default 8, divided by `top_k`.
            group_by_image: Put an image's requests in one batch. The results are then out of order.
            timeout: Seconds for an image's download.
        """
        return self.predict_batches(self._create_batches(requests, batch_size, group_by_image), timeout)

    def predict_batches(self, batches: Iterable[Batch], timeout: float = TIMEOUT) -> Iterator[Result]:
        """Yield the results for batches from `batch_by_image`, such as one process's share of them."""
        for batch, inputs in self._encode_batches(batches, timeout):
            first = batch[0]
            groups = self.model.predict_answers(self.processor, inputs, first.brief, first.top_k, first.options)
            yield from (Result(*pair) for pair in zip(batch, groups, strict=True))

    def score(
        self,
        requests: Iterable[Request],
        batch_size: int | None = None,
        *,
        group_by_image: bool = False,
        timeout: float = TIMEOUT,
    ) -> Iterator[Likelihood]:
        """Yield the likelihood of each request's `continuation`. The arguments are those of `predict`."""
        if not self.model.can_generate():
            raise ValueError(f"Scoring a continuation needs a language model, got {type(self.model).__name__}.")
        batches = self._create_batches(requests, batch_size, group_by_image)
        for batch, inputs in self._encode_batches(batches, timeout, has_labels=True):
            with torch.no_grad():
                logits = self.model(**inputs, question_strength=batch[0].options.get("question_strength")).logits
            # The processor ends an answer with the stop token, which is no part of a continuation.
            is_labelled = inputs["labels"] != IGNORE
            labels = inputs["labels"].masked_fill(is_labelled.cumsum(1) == is_labelled.sum(1, keepdim=True), IGNORE)
            logits, labels = align(logits, labels.to(logits.device), not self.model.config.is_encoder_decoder)
            is_greedy = ((logits.argmax(-1) == labels) | (labels == IGNORE)).all(1).tolist()
            log_probabilities = answer_losses(logits, labels, None).neg().tolist()
            yield from (Likelihood(*row) for row in zip(batch, log_probabilities, is_greedy, strict=True))

    def encode_request(self, request: Request) -> dict[str, Any]:
        """Return the model's inputs for `request`, including the trunk's output."""
        return next(self._encode_batches([[request]], TIMEOUT))[1]

    def _create_batches(
        self, requests: Iterable[Request], batch_size: int | None, group_by_image: bool
    ) -> Iterable[Batch]:
        check_batch_size(batch_size)
        if not isinstance(requests, Sequence) and not group_by_image:
            return self._read_stream(requests, batch_size)
        validated = list(map(self._validate_request, requests))
        return batch_by_image(validated, batch_size) if group_by_image else list(batch_in_order(validated, batch_size))

    def _read_stream(self, requests: Iterable[Request], batch_size: int | None) -> Iterator[Batch]:
        memo: dict[int, Image.Image] = {}
        for batch in batch_in_order((self._validate_request(request, memo) for request in requests), batch_size):
            memo.clear()
            yield batch

    def _validate_request(self, request: Request, snapshot_memo: dict[int, Image.Image] | None = None) -> Request:
        """Return `request`; with `snapshot_memo`, with copies of its images, which a generator may reuse or close."""
        try:
            check_top_k(request.top_k)
            self.processor.check_question(request.chat.question, request.brief)
            if request.continuation is not None:
                self.processor.check_answer(request.continuation)
            if any(image is None for image in request.chat.images):
                raise ValueError("An image is missing: every question needs one.")
            if snapshot_memo is None:
                return request
            turns = (
                replace(turn, images=tuple(snapshot(image, snapshot_memo) for image in turn.images))
                for turn in request.chat.turns
            )
            return replace(request, chat=replace(request.chat, turns=tuple(turns)))
        except ValueError as error:
            raise (ValueError(f"{request.name}: {error}") if request.name else error) from None

    def _encode_batches(
        self, batches: Iterable[Batch], timeout: float, has_labels: bool = False
    ) -> Iterator[tuple[Batch, dict[str, Any]]]:
        # A stream is not read in advance, and a cue model reads cached regions instead of pixels.
        is_prefetched = isinstance(batches, Sequence) and "pixel_values" in self.processor.model_input_names
        for batch, images in prefetch_batches(batches) if is_prefetched else ((batch, None) for batch in batches):
            if batch[0].seed is not None:
                torch.manual_seed(batch[0].seed)
            yield batch, self._encode_batch(batch, images, timeout, has_labels)

    @torch.no_grad()
    def _encode_batch(
        self, batch: Batch, images: list[object] | None, timeout: float, has_labels: bool
    ) -> dict[str, Any]:
        processor, chats = self.processor, [request.chat for request in batch]
        sources = [image for chat in chats for image in chat.images]
        urls = {source for source in sources if isinstance(source, str) and is_url(source)}
        downloads = {url: load_image(url, timeout=timeout) for url in urls}

        def replace_urls(values: list[object]) -> list[object]:
            return [downloads.get(value, value) if isinstance(value, str) else value for value in values]

        # The cue cache finds a file's entries faster than those of its decoded image.
        known_cues = [request.cues for request in batch for _ in request.chat.images]
        cues = processor.find_cues(replace_urls(sources), known_cues)
        answers = [request.continuation for request in batch] if has_labels else None
        inputs = dict(
            processor.encode_chats(chats, replace_urls(images or sources), answers, batch[0].brief, cues=cues)
        )
        if any(request.tower_question for request in batch):
            questions = [
                request.tower_question or processor.check_question(request.chat.question, request.brief)
                for request in batch
                for _ in request.chat.images
            ]
            inputs |= processor.encode_questions(questions, brief=False)
        if self.model.training:
            self.model.eval()
        return inputs | self.model.precompute_inputs(inputs, self._get_trunk_cache())

    def _get_trunk_cache(self) -> TrunkCache:
        """Return the cache, replacing it if `set_speedups` has changed its size."""
        current, configured = self._trunk_cache, self.model.create_trunk_cache()
        if (current.max_bytes, current.max_images) != (configured.max_bytes, configured.max_images):
            self._trunk_cache = configured
        return self._trunk_cache
