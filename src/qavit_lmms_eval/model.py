"""The model class that lmms-eval drives."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from accelerate import Accelerator
from lmms_eval.api.instance import GenerationResult, Instance
from lmms_eval.api.model import lmms
from tqdm.auto import tqdm

from qavit_hf.cli.model_options import load_model
from qavit_hf.inference.batching import DEFAULT_BATCH_SIZE
from qavit_lmms_eval.answerer import Answerer
from qavit_lmms_eval.queries import Query, read_query

_LOADING = ("revision", "dtype", "max_tiles", "max_question_tokens", "max_answer_tokens", "allow_unknown_tokens")


class QAViT(lmms):
    """A question-aware model, or a stock host, which is retrofitted. The arguments come from `--model_args`.

    Args:
        pretrained: A folder or Hub id.
        own_prompt: See `Answerer`; likewise `question_strength`.
        batch_size: A number, or `"auto"` for the pipeline's default, up to `max_batch_size`.
        device: For a single process. Several each take the device that their launcher gave them.
        options: Those of `qavit eval` with the same names, such as `dtype` and `max_tiles`.
    """

    def __init__(
        self,
        pretrained: str | None = None,
        own_prompt: bool = False,
        question_strength: float | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if unknown := options.keys() - _LOADING:
            known = ", ".join(("pretrained", "own_prompt", "question_strength", *_LOADING))
            raise ValueError(f"Unknown model argument {min(unknown)!r}. The arguments are {known}.")
        if not pretrained:
            raise ValueError("Name the model's folder or Hub id: --model_args pretrained=out")
        if not isinstance(own_prompt, bool):
            raise ValueError(f"own_prompt must be true or false, not {own_prompt!r}.")
        if str(batch_size).startswith("auto"):
            batch_size = min(DEFAULT_BATCH_SIZE, max_batch_size or DEFAULT_BATCH_SIZE)
        if not str(batch_size).isdecimal() or int(batch_size) < 1:
            raise ValueError(f"batch_size must be 1 or more, or auto, not {batch_size!r}.")
        self.batch_size, self.own_prompt, self.question_strength = int(batch_size), own_prompt, question_strength

        self.accelerator = Accelerator()
        self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes
        place = device if device and self.world_size == 1 else self.accelerator.device
        # lmms-eval turns a folder or a revision that is all digits into a number.
        names = {"model": str(pretrained), "revision": str(options.get("revision", "")) or None}
        self.model, self.processor = load_model(Namespace(**{"dtype": None, "device": place} | options | names))
        if not self.model.can_generate():
            raise ValueError(f"{pretrained} is a cue model, which does not generate text. Score it with `qavit eval`.")
        self.model.eval()
        self.device = self.model.device

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        return self._answerer().generate(self._queries(requests), [request.args[1] for request in requests])

    def loglikelihood(self, requests: Sequence[Instance]) -> list[GenerationResult]:
        """A loss and whether the continuation is greedy. Despite the name, lmms-eval picks the lowest value."""
        queries, continuations = self._queries(requests), []
        for request in requests:
            _, target, _, doc_id, task, split = request.args
            continuations.append(str(target(self.task_dict[task][split][doc_id]) if callable(target) else target))
        # lmms-eval 0.7.3 turns a bare pair into a string that it then cannot score, but passes `text` on untouched.
        return [GenerationResult(pair) for pair in self._answerer().compute_losses(queries, continuations)]

    def generate_until_multi_round(self, requests: Sequence[Instance]) -> list[str]:
        raise NotImplementedError("The qavit model does not run tasks of several rounds.")

    def _answerer(self) -> Answerer:
        # Not kept: lmms-eval frees the weights before scoring, by deleting this object's modules.
        settings = (self.batch_size, self.own_prompt, self.question_strength)
        return Answerer(self.model, self.processor, *settings, progress=self.rank == 0)

    def _queries(self, requests: Sequence[Instance]) -> list[Query]:
        queries = []
        for request in tqdm(requests, desc="Reading images", unit="request", disable=self.rank > 0):
            if len(request.args) != 6:
                raise ValueError(f"{request.task_name} asks about text alone, and this model needs an image.")
            prompt, _, doc_to_visual, doc_id, task, split = request.args
            queries.append(read_query(prompt, doc_to_visual, self.task_dict[task][split], doc_id, task))
        return queries
