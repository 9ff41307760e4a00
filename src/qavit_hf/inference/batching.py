"""Dividing requests into batches. Those of one batch have the same decoding settings."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from qavit_hf.images import PREFETCH_COUNT, image_key, prefetch_images
from qavit_hf.inference.requests import Request

Batch = Sequence[Request]

DEFAULT_BATCH_SIZE = 8


def check_batch_size(batch_size: int | None) -> None:
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}.")


def batch_in_order(requests: Iterable[Request], batch_size: int | None) -> Iterator[list[Request]]:
    """Batch consecutive requests, reading no further than the current batch needs."""
    for _, group in itertools.groupby(requests, _get_settings):
        for first in group:
            yield [first, *itertools.islice(group, _get_capacity(first, batch_size) - 1)]  # noqa: B031


def batch_by_image(requests: Iterable[Request], batch_size: int | None) -> list[list[Request]]:
    """Batch requests in order of their images' first use. An image's are split only if they exceed `batch_size`."""
    distinct_settings: list[object] = []
    groups: dict[int, dict[Hashable, list[Request]]] = {}
    for request in requests:
        if (settings := _get_settings(request)) not in distinct_settings:
            distinct_settings.append(settings)
        key = tuple(_get_image_keys(request))
        groups.setdefault(distinct_settings.index(settings), {}).setdefault(key, []).append(request)
    batches: list[list[Request]] = []
    for by_image in groups.values():
        batches.append([])
        for group in by_image.values():
            for chunk in itertools.batched(group, capacity := _get_capacity(group[0], batch_size)):
                if len(batches[-1]) + len(chunk) > capacity:
                    batches.append([])
                batches[-1] += chunk
    return batches


def prefetch_batches(batches: Iterable[Batch]) -> Iterator[tuple[Batch, list[object]]]:
    """Yield each batch with its images, of which the first few distinct ones were decoded in other threads.

    The processor decodes any others, so that a large batch is never in memory at full size.
    """

    def plan_batch(batch: Batch) -> tuple[Batch, list[tuple[Hashable, object]], dict[Hashable, object]]:
        pairs = [pair for request in batch for pair in zip(_get_image_keys(request), request.chat.images, strict=True)]
        return batch, pairs, dict(itertools.islice(dict(pairs).items(), PREFETCH_COUNT))

    plans, upcoming_plans = itertools.tee(map(plan_batch, batches))
    upcoming = prefetch_images(source for *_, selected in upcoming_plans for source in selected.values())
    for batch, pairs, selected in plans:
        decoded = {key: next(upcoming) for key in selected}
        yield batch, [decoded.get(key, source) for key, source in pairs]


def _get_image_keys(request: Request) -> list[Hashable]:
    images = enumerate(request.chat.images)
    return [image_key(image) if request.image_id is None else (request.image_id, index) for index, image in images]


def _get_settings(request: Request) -> object:
    return request.brief, request.top_k, request.options


def _get_capacity(request: Request, batch_size: int | None) -> int:
    # A streamer takes one sequence at a time. Each candidate answer is a row of the language model's batch.
    return 1 if "streamer" in request.options else batch_size or max(1, DEFAULT_BATCH_SIZE // request.top_k)
