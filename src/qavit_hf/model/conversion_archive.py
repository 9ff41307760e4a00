"""Reading a `torch.save` file without running anything that it names.

A pickle calls whatever it imports. Here it imports nothing: each name stands for a plain container or for an object
that does nothing, and a tensor is a record of where its bytes lie. So an optimizer's state is never read, and the
weights are read one at a time.
"""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
}
# By the end of a class's name. The authors' config is made of ruamel.yaml's subclasses of these.
_PLAIN = {"Dict": dict, "Map": dict, "Seq": list, "set": set, "Float": float, "String": str, "Int": int, "Boolean": int}
_EXPECTED = ("__builtin__.set", "builtins.set", "collections.OrderedDict", "ruamel.yaml.")


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A view of one of the archive's entries."""

    entry: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Archive:
    """An open checkpoint file.

    Attributes:
        content: The saved object, with a `StoredTensor` for each tensor.
        foreign: The names in the pickle that a checkpoint of the authors' code has no need of.
    """

    def __init__(self, file: IO[bytes], name: str | Path) -> None:
        self._name = name
        try:
            self._zip = zipfile.ZipFile(file)
            (index,) = (entry for entry in self._zip.namelist() if entry.partition("/")[2] == "data.pkl")
            self._root = index.partition("/")[0]
            with self._zip.open(index) as stream:
                unpickler = _InertUnpickler(stream)
                self.content = unpickler.load()
        except Exception as error:  # a damaged pickle can fail in any way
            raise ValueError(
                f"{name} is not a checkpoint saved by PyTorch 1.6 or later, or its download is incomplete: {error}"
            ) from error
        self.foreign = unpickler.foreign

    def read(self, stored: StoredTensor) -> Tensor:
        try:
            data = bytearray(self._zip.read(f"{self._root}/data/{stored.entry}"))
            return torch.frombuffer(data, dtype=stored.dtype).as_strided(stored.shape, stored.stride, stored.offset)
        except (KeyError, RuntimeError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{self._name} is damaged: {error}") from error

    def same(self, one: StoredTensor, other: StoredTensor) -> bool:
        return one == other or torch.equal(self.read(one), self.read(other))


class _Inert:
    """Takes any call, state and items, and keeps none."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.foreign: set[str] = set()

    def find_class(self, module: str, name: str) -> Any:
        # Functions and classes are made afresh, since a pickle can set attributes on what it is given.
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda saved, offset, shape, stride, *_: StoredTensor(saved[0], saved[1], offset, shape, stride)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if not f"{module}.{name}".startswith(_EXPECTED):
            self.foreign.add(f"{module}.{name}")
        elif plain := next((plain for ending, plain in _PLAIN.items() if name.endswith(ending)), None):
            return type("Plain", (plain,), {"__setstate__": lambda self, state: None})
        return type("Inert", (_Inert,), {})

    def persistent_load(self, saved: Any) -> tuple[str, torch.dtype]:
        _, dtype, entry, *_ = saved
        return entry, dtype
