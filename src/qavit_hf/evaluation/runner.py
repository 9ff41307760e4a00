"""Answer a task's questions in batches, on one process or several."""

import warnings
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..inference.batching import batch_by_image, check_batch_size
from ..inference.predictor import Predictor
from ..inference.requests import Request, Result
from ..model.dropout import evaluating
from ..model.generation import check_top_k
from ..processing.base import BaseProcessor
from ..processing.chat import Chat
from .journal import JOURNAL_FILE, Answers, StoredAnswer, discard_results, extend_journal
from .processes import Processes
from .provenance import Run, describe_run, fingerprint_run
from .results import Evaluation, Prediction
from .resuming import load_finished_evaluation, open_journal
from .task import Task, attach_cues, image_location

# Processes gather their answers after this many batches each, which evens out their speeds.
_GATHER_INTERVAL_BATCHES = 4


def check_options(batch_size: int, generation: Mapping[str, Any]) -> None:
    check_batch_size(batch_size)
    check_top_k(generation.get("top_k", 1))
    if "cues" in generation:
        raise ValueError("Which cues to read is a setting of the processor, as in `processor.update(cues=['ocr'])`.")


def run_task(
    model: PreTrainedModel,
    processor: BaseProcessor,
    task: Task,
    *,
    out: Path | None,
    overwrite: bool,
    batch_size: int,
    progress: bool,
    generation: Mapping[str, Any],
) -> Evaluation:
    """Answer and score a task. Every process gets the result; only the first touches `out`, which it has locked."""
    model, processes = extract_model_from_parallel(model, keep_torch_compile=False), Processes()
    if len(set(processes.gather(lambda: zlib.crc32(repr([task.questions, task.image_indices]).encode())))) > 1:
        raise ValueError("The processes were given different data. Give each the whole data set; they share it out.")

    hidden = not progress or processes.rank > 0
    predictor = Predictor(model, processor)
    task = _extract_cues(processor, task, processes, not hidden)
    run = Run(model, processor, task, generation)
    settings = describe_run(run, batch_size) | {"processes": processes.count}
    answers: Answers = {}
    if out is not None:
        fingerprint = fingerprint_run(run, processes)
        settings["fingerprint"] = fingerprint.digests
        if overwrite:
            processes.on_first(lambda: discard_results(out))
        if finished := processes.on_first(lambda: load_finished_evaluation(out, run, fingerprint)):
            return finished
        answers = processes.on_first(lambda: open_journal(out, run, fingerprint))

    batches = batch_by_image(_create_requests(run, answers), batch_size)
    stride = 1 if processes.count == 1 else processes.count * _GATHER_INTERVAL_BATCHES
    bar = tqdm(desc=task.name, total=len(task.examples), initial=len(answers), unit="question", disable=hidden)
    results = predictor.predict_batches(batches[processes.rank :: processes.count])
    device = next(model.parameters()).device
    # Training goes on afterwards, from the random state that it had.
    forked = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    failure = None
    with bar, evaluating(model), forked:
        for start in range(0, len(batches), stride):
            count = sum(map(len, batches[start + processes.rank : start + stride : processes.count]))
            completed: Answers = {}
            try:
                processes.gather(partial(_store_answers, islice(results, count), completed))
            except Exception as error:
                failure = error
            # A failure in one batch must not discard the other batches since the last exchange.
            new = {index: answer for share in processes.gather(completed.copy) for index, answer in share.items()}
            if out is not None:
                processes.on_first(partial(extend_journal, out, fingerprint.keys, new))
            if failure:
                raise failure
            answers |= new
            bar.update(len(new))

    evaluation = processes.on_first(lambda: _score(task, answers, settings))
    if out is not None:
        processes.on_first(lambda: evaluation.save(out))
        processes.on_first((out / JOURNAL_FILE).unlink)
    if evaluation.truncated_count and processes.rank == 0:
        limits = ", ".join(f"{limit} for {kind}" for kind, limit in run.token_limits.items())
        warnings.warn(
            f"{evaluation.truncated_count} of {len(answers)} predictions reached the generation limit "
            f"({limits}). To raise it, set --max-new-tokens (max_new_tokens=).",
            stacklevel=3,
        )
    return evaluation


def _extract_cues(processor: BaseProcessor, task: Task, processes: Processes, progress: bool) -> Task:
    """The task with its examples' cues, which the processes extract between them."""
    if not processor.extracts:
        return replace(task, examples=attach_cues(processor, task.examples, False))
    local_indices = [
        index for index, image in enumerate(task.image_indices) if image % processes.count == processes.rank
    ]

    def extract() -> dict[int, Any]:
        cued = attach_cues(processor, [task.examples[index] for index in local_indices], progress)
        return {index: example.cues for index, example in zip(local_indices, cued, strict=True)}

    cues = {index: entry for share in processes.gather(extract) for index, entry in share.items()}
    return replace(task, examples=[replace(example, cues=cues[index]) for index, example in enumerate(task.examples)])


def _create_requests(run: Run, answered: Answers) -> Iterator[Request]:
    """Yield a request for each unanswered example, by image, and the questions before the captions."""
    task = run.task
    for is_caption in (False, True):
        indices = [
            i for i, row in enumerate(task.examples) if i not in answered and (row.question is None) == is_caption
        ]
        if not indices:
            continue
        # Each process decodes its own batches. Under FSDP, `generate` would wait for the others at every token.
        options = {"synced_gpus": False, **run.generation}
        options["max_new_tokens"] = run.get_token_limit(indices[0]) or options.get("max_new_tokens")
        brief, top_k = options.pop("brief", not is_caption), options.pop("top_k", 1)
        for index in sorted(indices, key=task.image_indices.__getitem__):
            example = task.examples[index]
            chat = Chat.of_question(task.questions[index], example.image)
            # With a seed, sampled answers depend neither on which process got the batch nor on a resumption.
            seed, image_id = zlib.crc32(f"{task.seed} {index}".encode()), task.image_indices[index]
            yield Request(chat, brief, top_k, options, example.cues, seed=seed, image_id=image_id, tag=index)


def _store_answers(results: Iterator[Result], answers: Answers) -> None:
    """Add each result to `answers` as it completes."""
    for result in results:
        best = result.answers[0]
        answers[result.request.tag] = StoredAnswer(best.text, best.score, len(best.token_ids), best.truncated)


def _score(task: Task, answers: Answers, settings: Mapping[str, Any]) -> Evaluation:
    predictions = [
        Prediction(
            id=example.id,
            question=task.questions[index],
            prediction=answers[index].text,
            references=tuple(example.answers),
            probability=answers[index].probability,
            image=image_location(example.image),
            image_index=task.image_indices[index],
            type=example.type,
            cues={name: list(entries) for name, entries in example.cues.items()} if example.cues else None,
            truncated=answers[index].truncated,
        )
        for index, example in enumerate(task.examples)
    ]
    scored = Evaluation.of(predictions, task.metric, benchmark=task.benchmark, subsets=task.subsets, settings=settings)
    return replace(scored, submission_ids=task.submission_ids)
