"""The part that the cues with a transformers model share."""

import hashlib
import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from qavit_hf.cues.base import Cue, Record
from qavit_hf.hardware import cpu_has_bf16, default_device
from qavit_hf.hub.private_data import REDACTED_PATH

_DTYPES = ("auto", "float32", "bfloat16")
_MODEL_FILES = ("*config.json", "*.safetensors", "pytorch_model*.bin")


class PretrainedCue(Cue):
    """A cue whose settings name a `model`, its `revision` and its `dtype`."""

    def __init__(self, settings: Mapping[str, Any], device: torch.device | str | None = None) -> None:
        super().__init__(settings, device)
        name = os.fspath(self.settings["model"])
        # Saved as typed, a relative path would be taken for a Hub id in any other working directory.
        self.settings["model"] = os.path.abspath(name) if os.path.isdir(name) else name
        if self.settings["model"] != self.defaults["model"]:
            self.settings["revision"] = settings.get("revision")

    def _check(self, name: str, value: Any) -> None:
        super()._check(name, value)
        if name == "dtype" and value not in _DTYPES:
            raise ValueError(f"dtype must be one of {_DTYPES}, not {value!r}")
        if name == "model" and not (value and isinstance(value, str | os.PathLike)):
            raise ValueError(f"model must be a Hub id or a folder, not {value!r}")
        if name == "revision" and not isinstance(value, str | None):
            raise ValueError(f"revision must be text, not {value!r}")

    @cached_property
    def model_id(self) -> str:
        """Names the weights wherever they are kept: a Hub id with its commit, or the digest of a folder's files."""
        name = self.settings["model"]
        if name == REDACTED_PATH:
            raise FileNotFoundError(
                "This cue's `model` is a local directory, whose path is not published or copied with the processor. "
                'Set it in `cue_settings`, as in `{"reference": {"model": "path/to/model"}}`.'
            )
        if not os.path.isdir(name):
            from transformers.utils import cached_file

            revision = self.settings["revision"]
            if len(revision or "") != 40:
                revision = Path(cached_file(name, "config.json", revision=revision)).parent.name
            return f"{name}@{revision}"
        digest = hashlib.sha256()
        for path in sorted(path for pattern in _MODEL_FILES for path in Path(name).glob(pattern)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return f"sha256:{digest.hexdigest()}"

    def signature(self) -> dict[str, Any]:
        return super().signature() | {"model": self.model_id, "revision": None}

    def load_model(self, auto_class: Any) -> Any:
        """Load the model on its device, in its precision."""
        from transformers.utils import logging

        # A forked data loader worker cannot use its parent's GPU.
        device = "cpu" if torch.utils.data.get_worker_info() else self.device or default_device()
        dtype = self.settings["dtype"]
        if dtype == "auto":
            # A GPU is fast enough in float32, where the size of a batch makes no difference that shows.
            dtype = "bfloat16" if torch.device(device).type == "cpu" and cpu_has_bf16() else "float32"
        name, options = self.settings["model"], {"revision": self.settings["revision"], "dtype": getattr(torch, dtype)}
        # transformers would warn of the weights that go unused, such as a classifier's.
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            # Loading happens at the first miss, which must not shift the random numbers of a training run.
            with torch.random.fork_rng(devices=[]):
                model, report = auto_class.from_pretrained(name, output_loading_info=True, **options)
        finally:
            logging.set_verbosity(verbosity)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{name} lacks {len(missing)} weights of a {type(model).__name__}, such as {missing[0]}.")
        return model.to(device, memory_format=torch.channels_last)

    @cached_property
    def _statistics(self) -> tuple[np.ndarray, np.ndarray]:
        from transformers import ImageProcessingMixin

        config, _ = ImageProcessingMixin.get_image_processor_dict(
            self.settings["model"], revision=self.settings["revision"]
        )
        normalises = config.get("do_normalize", True)
        mean, deviation = (config["image_mean"], config["image_std"]) if normalises else (0, 1)
        return np.array(mean, np.float32), np.array(deviation, np.float32)

    def analyse(self, images: Sequence[Image.Image]) -> list[Record]:
        model, (mean, deviation) = self.engine, self._statistics
        # Resized here, as image processors give other pixels with torchvision than without.
        resized = [image.resize(self.input_size(*image.size), Image.Resampling.BICUBIC) for image in images]
        # Padding would make a record depend on its batch, so only images of one size go together. A CPU gains
        # nothing from a batch, and alone an image gives the same result to the bit.
        batches = defaultdict(list)
        for position, image in enumerate(resized):
            batches[position if model.device.type == "cpu" else image.size].append(position)
        records: dict[int, Record] = {}
        for positions in batches.values():
            pixels = (np.array([resized[position] for position in positions]) / np.float32(255) - mean) / deviation
            with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
                output = model(pixel_values=torch.from_numpy(pixels).permute(0, 3, 1, 2).to(model.device, model.dtype))
            records |= {position: self.record(output, row, images[position]) for row, position in enumerate(positions)}
        return [records[position] for position in range(len(images))]

    @abstractmethod
    def input_size(self, width: int, height: int) -> tuple[int, int]:
        """The width and height at which the model sees an image."""

    @abstractmethod
    def record(self, output: Any, row: int, image: Image.Image) -> Record:
        """Make an image's record from its row of the model's output."""
