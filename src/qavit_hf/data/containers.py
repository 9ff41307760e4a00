"""The two results of `load_examples`: an indexed sequence, and a stream."""

import random
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import overload

from qavit_hf.data.source import Origin, Table
from qavit_hf.examples import Example


class _Named:
    _origin: Origin

    @property
    def name(self) -> str:
        """A short name: the benchmark's, or else the file's stem or the name on the Hub."""
        return self._origin.name

    @property
    def benchmark(self) -> str | None:
        """The official data set that this is, such as `"vqav2"`, or `None`."""
        return self._origin.benchmark

    @property
    def hub_id(self) -> str | None:
        """The Hub repository that it came from, or `None`."""
        return self._origin.hub_id


class Examples(_Named, Sequence[Example]):
    """Checked examples with their images undecoded. Slices and sums are `Examples` too.

    Attributes:
        table: For a whole file, folder or Hub data set with named columns, reads its rows again as they are written.
    """

    table: Table | None = None

    def __init__(self, examples: list[Example], rows: Iterable[int], origins: list[Origin], origin: Origin) -> None:
        self._examples = examples
        self._rows = rows if isinstance(rows, array) else array("q", rows)
        self._origins = origins
        self._origin = origin

    def __len__(self) -> int:
        return len(self._examples)

    def __iter__(self) -> Iterator[Example]:
        return iter(self._examples)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> "Examples": ...

    def __getitem__(self, index: int | slice) -> "Example | Examples":
        if isinstance(index, slice):
            return Examples(self._examples[index], self._rows[index], self._origins[index], self._origin)
        return self._examples[index]

    def __add__(self, other: "Examples") -> "Examples":
        """Join two parts of a data set under the first one's name. Their ids are kept as they are."""
        if not isinstance(other, Examples):
            return NotImplemented
        return Examples(
            self._examples + other._examples, self._rows + other._rows, self._origins + other._origins, self._origin
        )

    def __repr__(self) -> str:
        return f"<Examples {self.name!r}: {len(self):,}>"

    def take(self, indices: Sequence[int]) -> "Examples":
        """The examples at these positions, which keep their rows."""
        examples, rows, origins = self._examples, self._rows, self._origins
        return Examples(
            [examples[i] for i in indices], [rows[i] for i in indices], [origins[i] for i in indices], self._origin
        )

    def by_row(self) -> dict[int, Example]:
        """The first example of each row, by the row's number."""
        return dict(zip(reversed(self._rows), reversed(self._examples), strict=True))

    def where(self, index: int) -> str:
        """Name an example's row as its author would find it, such as `"shelves.csv row 12"`."""
        return self._origins[index].where(self._rows[index])


class ExampleStream(_Named, Iterable[Example]):
    """Examples that are read as they are needed. Each pass starts afresh, and raises `DataError` at a bad row."""

    def __init__(self, read: Callable[[], Iterator[Example]], origin: Origin) -> None:
        self._read = read
        self._origin = origin

    def __iter__(self) -> Iterator[Example]:
        return self._read()

    def __repr__(self) -> str:
        return f"<ExampleStream {self.name!r}>"

    def shuffled(self, seed: int, buffer_size: int = 1000) -> "ExampleStream":
        """Return the same examples mixed within a buffer, in an order that depends on `seed` alone."""
        if buffer_size < 1:
            raise ValueError(f"buffer_size must be at least 1, not {buffer_size}.")
        return ExampleStream(partial(_shuffle, self, seed, buffer_size), self._origin)


def _shuffle(examples: Iterable[Example], seed: int, buffer_size: int) -> Iterator[Example]:
    rng = random.Random(seed)
    buffer: list[Example] = []
    for example in examples:
        if len(buffer) < buffer_size:
            buffer.append(example)
        else:
            slot = rng.randrange(buffer_size)
            yield buffer[slot]
            buffer[slot] = example
    rng.shuffle(buffer)
    yield from buffer
