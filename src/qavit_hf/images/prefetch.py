"""Decoding the next images in other threads, while the caller works on the previous ones."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from PIL import Image

from qavit_hf.images.loading import load_image
from qavit_hf.images.sources import StoredImage, is_url, unwrap

# A phone's photo takes 50 MB once it is decoded.
PREFETCH_COUNT = 8
_THREAD_COUNT = 4


def prefetch_images(sources: Iterable[object]) -> Iterator[object]:
    """Yield an equivalent of each source for `load_image`, decoding up to `PREFETCH_COUNT` sources in advance.

    A source is yielded unchanged if it cannot be decoded in another thread, so `load_image` raises any error in order.
    """
    pending: deque[tuple[object, Future[Image.Image] | None]] = deque()

    def pop_image() -> object:
        source, future = pending.popleft()
        return source if future is None or future.exception() else future.result()

    executor = ThreadPoolExecutor(min(_THREAD_COUNT, os.cpu_count() or 1))
    try:
        for source in sources:
            future = None
            # An executor accepts no work once the main thread has ended, though other threads may continue.
            with suppress(RuntimeError):
                future = executor.submit(load_image, source) if _is_encoded(source) else None
            pending.append((source, future))
            if len(pending) > PREFETCH_COUNT:
                yield pop_image()
        while pending:
            yield pop_image()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _is_encoded(source: object) -> bool:
    """Open files and lazy PIL images are not thread-safe, and a download has its caller's timeout."""
    source = unwrap(source) if isinstance(source, Mapping | os.PathLike) else source
    return not is_url(source) if isinstance(source, str) else isinstance(source, bytes | StoredImage)
