"""Decode text files, in the encoding that the user gives or that chardet detects."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TextIO

import chardet

from qavit_hf.data.source import DataError

_SAMPLE_BYTES = 32 * 2**20
# No spreadsheet writes EBCDIC.
_ENCODING_ERAS = chardet.EncodingEra.ALL & ~chardet.EncodingEra.MAINFRAME
_REMEDY = "Give its encoding with --encoding (encoding= in Python)."


def detect_encoding(content: bytes, name: str) -> str:
    """Return the codec name for `content`. Any codec but UTF-8 is reported in a warning that names the file `name`.

    Raises:
        DataError: `content` is binary.
    """
    encoding = chardet.detect(
        content, encoding_era=_ENCODING_ERAS, max_bytes=_SAMPLE_BYTES, prefer_superset=False, compat_names=False
    )["encoding"]
    if encoding is None:
        raise DataError(f"Cannot read {name}: it is not text. {_REMEDY}")
    if encoding in ("ascii", "utf-8", "utf-8-sig"):
        return "utf-8"
    warnings.warn(
        f"{name} is read as {encoding}. To override that, give --encoding (encoding= in Python).", stacklevel=2
    )
    return encoding


@contextmanager
def report_decoding_errors(name: str) -> Iterator[None]:
    """Raise a `DataError` that names the file `name` for undecodable bytes or an unknown codec."""
    try:
        yield
    except (UnicodeError, LookupError) as error:
        if isinstance(error, KeyError | IndexError):
            raise
        raise DataError(f"Cannot read {name}: {error}. {_REMEDY}") from None


@dataclass(frozen=True)
class TextFile:
    """A file and its encoding. `requested_encoding` is the user's override, which applies to companion files too."""

    path: Path
    encoding: str
    requested_encoding: str | None = None

    @classmethod
    def detect(cls, path: Path, encoding: str | None = None) -> Self:
        """Detect the encoding from the first 32 MB, unless `encoding` is given."""
        with path.open("rb") as file:
            return cls(path, encoding or detect_encoding(file.read(_SAMPLE_BYTES), path.name), encoding)

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Open the file past any byte order mark, with every kind of line end read as `\\n`."""
        with report_decoding_errors(self.path.name), self.path.open(encoding=self.encoding) as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
