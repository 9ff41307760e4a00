"""What every cue provides: a costly look at an image, which is cached, and a cheap reading of the result."""

import importlib.util
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image

Record = dict[str, np.ndarray]
"""What a cue's model found in one image."""


class Cue(ABC):
    """One kind of text about an image.

    Attributes:
        defaults: Every setting, with its default.
        limits: The lowest and highest value of each numeric setting.
        reading_settings: The settings that only `read` uses, which can change without a new look at the images.
        version: Raise it when `analyse` changes its results, so that older cache entries are not used.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    limits: ClassVar[Mapping[str, tuple[float, float]]] = {}
    reading_settings: ClassVar[tuple[str, ...]] = ()
    version: ClassVar[int] = 1

    def __init__(self, settings: Mapping[str, Any], device: torch.device | str | None = None) -> None:
        if not isinstance(settings, Mapping):
            raise ValueError(f"its settings must be given by name, not as {settings!r:.60}")
        for name, value in settings.items():
            self._check(name, value)
        self.settings = {**self.defaults, **settings}
        self.device = device
        self._engines: dict[int, Any] = {}

    def _check(self, name: str, value: Any) -> None:
        if name not in self.defaults:
            raise ValueError(f"there is no setting {name!r}. The settings are {list(self.defaults)}")
        default = self.defaults[name]
        if name in self.limits:
            low, high = self.limits[name]
            kinds, kind = ((int,), "whole number") if type(default) is int else ((int, float), "number")
            if type(value) not in kinds or not low <= value <= high:
                raise ValueError(f"{name} must be a {kind} from {low:,} to {high:,}, not {value!r}")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_engines": {}}

    @property
    def engine(self) -> Any:
        """What `load` returned in this process."""
        # A fork inherits neither thread pools nor a GPU. The parent's engine is kept, as freeing it would hang.
        if (process := os.getpid()) not in self._engines:
            self._engines[process] = self.load()
        return self._engines[process]

    def move(self, device: torch.device) -> None:
        """From now on, run on `device`."""
        if device != self.device:
            self.device = device
            self._engines.pop(os.getpid(), None)

    def signature(self) -> dict[str, Any]:
        """Everything but the image that the result of `analyse` depends on."""
        used = {name: value for name, value in self.settings.items() if name not in self.reading_settings}
        return used | {"version": self.version}

    def load(self) -> Any:
        """Load the model. It is called once in each process that meets an image that is not in the cache."""
        return None

    @abstractmethod
    def analyse(self, images: Sequence[Image.Image]) -> list[Record]:
        """Look at RGB images. The record of each must not depend on the others."""

    @abstractmethod
    def read(self, record: Record) -> tuple[str, ...]:
        """Return the cue that a record holds."""


def pack_json(value: Any) -> np.ndarray:
    """Return a JSON value as an array, which a record or a safetensors file can hold."""
    return np.frombuffer(bytearray(json.dumps(value).encode()), np.uint8)


def unpack_json(array: np.ndarray) -> Any:
    """The inverse of `pack_json`."""
    return json.loads(array.tobytes())


def require(extra: str, *modules: str) -> None:
    """Raise an `ImportError` with the install command unless an extra's modules are there."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise ImportError(
            f'The {extra} cue needs {" and ".join(missing)}. In your clone of qavit-hf, run: pip install ".[{extra}]"'
        )
