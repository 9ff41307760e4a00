"""Answering and scoring queries with a `Predictor`. Nothing here needs lmms-eval."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedModel

from qavit_hf.inference.predictor import Predictor
from qavit_hf.inference.requests import Likelihood, Request, Result
from qavit_hf.processing.chat import Chat
from qavit_hf.processing.processor import QAViTProcessor
from qavit_lmms_eval.decoding import read_settings
from qavit_lmms_eval.queries import Query


@dataclass
class Answerer:
    """Gives the language model the task's prompt, and the tower the bare question.

    Results come in the order of the queries, all of whose text is checked before the first is run.

    Attributes:
        own_prompt: Put the bare question in the model's own prompt instead, as `qavit eval` does.
        question_strength: Overrides the model's own.
    """

    model: PreTrainedModel
    processor: QAViTProcessor
    batch_size: int
    own_prompt: bool = False
    question_strength: float | None = None
    progress: bool = True

    def generate(self, queries: Sequence[Query], settings: Sequence[Mapping[str, Any]]) -> list[str]:
        """Return each query's answer, under its task's `generation_kwargs`."""
        requests = [self._create_request(index, query, settings[index]) for index, query in enumerate(queries)]
        results = Predictor(self.model, self.processor).predict(requests, self.batch_size, group_by_image=True)
        return [result.answers[0].text for result in self._collect_results(results, len(queries))]

    def compute_losses(self, queries: Sequence[Query], continuations: Sequence[str]) -> list[tuple[float, bool]]:
        """Return each continuation's negative log-probability, and whether greedy decoding would begin with it."""
        requests = [self._create_request(index, query, {}, continuations[index]) for index, query in enumerate(queries)]
        results = Predictor(self.model, self.processor).score(requests, self.batch_size, group_by_image=True)
        return [(-result.log_probability, result.is_greedy) for result in self._collect_results(results, len(queries))]

    def _create_request(
        self, index: int, query: Query, settings: Mapping[str, Any], continuation: str | None = None
    ) -> Request:
        try:
            question = self.processor.check_question(query.question or query.prompt, brief=query.question is not None)
        except ValueError as error:
            raise ValueError(f"{query.location}: {error}") from None
        brief = self.own_prompt and query.question is not None
        return Request(
            Chat.of_question(query.question if brief else query.prompt, *query.images),
            brief,
            options=read_settings({"question_strength": self.question_strength, **settings}),
            tower_question=question,
            continuation=continuation,
            name=query.location,
            tag=index,
        )

    def _collect_results[T: (Result, Likelihood)](self, results: Iterator[T], count: int) -> list[T]:
        progress_bar = tqdm(results, desc="Answering", total=count, unit="request", disable=not self.progress)
        return sorted(progress_bar, key=lambda result: result.request.tag)
