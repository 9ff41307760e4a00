"""Telling one input from many, and joining rows into a batch's tensors."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

_OPTION_GROUPS = ("processor_kwargs", "common_kwargs", "text_kwargs", "images_kwargs")
# The attention mask is always returned, and the tokenizer logs nothing.
_REDUNDANT_OPTIONS = ("return_attention_mask", "verbose")


def is_many(value: Any) -> bool:
    """Whether `value` is a collection or stream of inputs. Text, an image's array, files and dicts are single."""
    if isinstance(value, str | bytes | bytearray | memoryview | os.PathLike | Mapping) or hasattr(value, "read"):
        return False
    if getattr(value, "ndim", None) in (0, 2, 3):
        return False
    return isinstance(value, Iterable) or (isinstance(value, Sized) and hasattr(value, "__getitem__"))


def each(values: Any) -> Iterator[Any]:
    """Iterate over a collection. A map-style data set need not raise `IndexError` at its end."""
    return iter(values) if isinstance(values, Iterable) else (values[index] for index in range(len(values)))


def as_list(value: Any) -> list[Any]:
    return list(each(value)) if is_many(value) else [value]


def flatten_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Merge groups such as `text_kwargs` into the other options, and drop those that are `None`."""
    flat: dict[str, Any] = {}
    for name, value in options.items():
        if value is not None:
            flat |= flatten_options(value) if name in _OPTION_GROUPS else {name: value}
    return flat


@dataclass(frozen=True)
class Padding:
    """A tokenizer's arguments, for the language model's input rows."""

    padding: Any = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    padding_side: str | None = None
    truncation: bool | str = field(default=False, compare=False)
    add_special_tokens: bool = field(default=True, compare=False)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Padding":
        given = flatten_options(options)
        names = [option.name for option in fields(cls)]
        if unknown := given.keys() - {*names, *_REDUNDANT_OPTIONS}:
            raise TypeError(
                f"Unknown processor option {min(unknown)!r}. A call takes {', '.join(names)}. The prompt and the "
                "limits are settings, as in `processor.update(max_tiles=1)`."
            )
        return cls(**{name: given[name] for name in names if name in given})

    @property
    def truncation_length(self) -> int | None:
        return None if self.truncation in (False, "do_not_truncate") else self.max_length

    def __post_init__(self) -> None:
        if self.padding not in (True, False, "longest", "max_length", "do_not_pad"):
            raise ValueError(f"Unknown padding {self.padding!r}. Use True or 'max_length'.")
        if self.padding == "max_length" and self.max_length is None:
            raise ValueError("padding='max_length' needs `max_length`.")
        if self.padding_side not in (None, "left", "right"):
            raise ValueError(f"Unknown padding_side {self.padding_side!r}. Use 'left' or 'right'.")

    def side(self, encoder_decoder: bool) -> str:
        if encoder_decoder and self.padding_side == "left":
            raise ValueError("An encoder-decoder host is padded on the right. Leave out `padding_side`.")
        # A decoder continues from its last token, so its padding goes in front.
        return self.padding_side or ("right" if encoder_decoder else "left")

    def width(self, rows: Sequence[list[int]]) -> int:
        width = max(map(len, rows))
        if self.max_length is not None:
            if width > self.max_length:
                raise ValueError(
                    f"An input has {width} tokens, over max_length={self.max_length}. The processor never truncates "
                    "an image, a bare question or its answer. Raise `max_length` or leave it out."
                )
            width = self.max_length if self.padding == "max_length" else width
        return width + -width % (self.pad_to_multiple_of or 1)


def pad(rows: Sequence[list[int]], value: int, side: str = "right", width: int | None = None) -> Tensor:
    """`(rows, width)`; by default as wide as the longest row."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    tensor = pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)
    extra = 0 if width is None else width - tensor.shape[1]
    return functional.pad(tensor, (extra, 0) if side == "left" else (0, extra), value=value)


def padded(
    prefix: str, rows: Sequence[list[int]], tokenizer: Any, side: str = "right", width: int | None = None
) -> dict[str, Tensor]:
    return {
        f"{prefix}input_ids": pad(rows, tokenizer.pad_token_id or 0, side, width),
        f"{prefix}attention_mask": pad([[1] * len(row) for row in rows], 0, side, width),
    }


def join_images(tensors: list[Tensor]) -> Tensor:
    """Join images' tensors. An image with fewer tiles than another gets blank ones, as from the stock processor."""
    if len({tensor.shape[1:] for tensor in tensors}) == 1:
        return torch.cat(tensors)
    return pad_sequence([tensor[0] for tensor in tensors], batch_first=True)
