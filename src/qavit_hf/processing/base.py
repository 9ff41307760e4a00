"""What the project's processors share: checked settings, cues, saving and publishing."""

import json
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, ClassVar

from transformers import BatchFeature, ProcessorMixin
from transformers.utils import PROCESSOR_NAME

from qavit_hf.examples import Cues
from qavit_hf.hub import files
from qavit_hf.hub.private_data import hide_private_data
from qavit_hf.hub.publishable import pop_destination, record_processor_save
from qavit_hf.hub.shim import CUE_MODEL, InstalledCode, auto_map, write_shim
from qavit_hf.hub.staging import stage_files
from qavit_hf.hub.upload import Destination, Upload
from qavit_hf.processing.chat import chats_of
from qavit_hf.processing.padding import as_list, is_many
from qavit_hf.processing.settings import SharedSettings


class BaseProcessor(InstalledCode, ProcessorMixin):
    """Each field of `settings_class` is an attribute of the processor, and is saved with it.

    Attributes:
        cue_extractor: The `CueExtractor` for the `cues` setting, once one has been needed. It holds the reference
            index.
        generative: Whether its model writes answers, or picks them from a pool.
    """

    settings_class: ClassVar[type[SharedSettings]]
    generative: ClassVar[bool]
    host_type: str
    cues: list[str]
    cue_extractor: Any = None

    @classmethod
    def setting_names(cls) -> list[str]:
        return [field.name for field in fields(cls.settings_class)]

    @property
    def extracts(self) -> bool:
        """Whether this processor runs its `cue_extractor` on images."""
        return bool(self.cues) or not self.generative

    def update(self, **settings: Any) -> None:
        """Change settings, after checking them."""
        names = self.setting_names()
        if unknown := settings.keys() - set(names):
            raise TypeError(f"Unknown setting {min(unknown)!r}. The settings are {', '.join(names)}.")
        new = self.settings_class(**{name: getattr(self, name) for name in names if hasattr(self, name)} | settings)
        self._complete(new)
        wanted = new.cues or new.cue_settings or not self.generative or self.cue_extractor
        if wanted and (self.cue_extractor is None or settings.keys() & {"cues", "cue_settings"}):
            from qavit_hf.cues import CueExtractor

            self.cue_extractor = (self.cue_extractor or CueExtractor(())).changed(new.cues, new.cue_settings)
        # The extractor has taken these over, and is the one to save them.
        new.cue_settings = None
        self.__dict__.update(asdict(new))

    def _complete(self, settings: Any) -> None:
        """Fill in and check those of the new settings that depend on the model."""

    def settings(self) -> dict[str, Any]:
        """Everything that `update` can change, less the cues' settings while they have no effect."""
        settings = {name: getattr(self, name) for name in self.setting_names()}
        if self.extracts:
            return settings | {"cue_settings": self.cue_extractor.settings}
        return {
            name: value for name, value in settings.items() if name not in ("cues", "max_cue_tokens", "cue_settings")
        }

    def __call__(
        self,
        images: Any = None,
        text: Any = None,
        answers: Any = None,
        *,
        cues: Any = None,
        brief: bool | Sequence[bool] = True,
        return_tensors: str | None = "pt",
        **padding: Any,
    ) -> BatchFeature:
        """Prepare a batch. It is always padded, and nothing but cues is ever cut.

        Args:
            images: Anything that `load_image` reads, or a list with one for each question. One serves them all.
            text: The bare question, or a list of them.
            answers: For training: an answer for each question, or a list of its annotators' answers.
            cues: Known cues, as `find_cues` takes them. Those of the `cues` setting that are not given are extracted.
            brief: Whether the prompt asks for a short answer, for all questions or for each.
            padding: A tokenizer's `padding`, `padding_side`, `pad_to_multiple_of` and `max_length`. An input over
                `max_length` is an error, whatever `truncation` says.
        """
        chats, images, briefs = chats_of(images, text, brief)
        if answers is not None:
            # Beside a single question, a list holds its annotators' answers.
            answers = as_list(answers) if is_many(text) or len(chats) > 1 else [answers]
        return self.encode_chats(chats, images, answers, briefs, return_tensors, cues=cues, **padding)

    def find_cues(self, images: Sequence[Any], given: Any = None, *, progress: bool = False) -> list[Cues]:
        """Each image's cues, by name.

        Args:
            given: Cues to use in place of extracting them, such as `{"ocr": ["STOP"]}`: one dict for all images,
                or a list with a dict or `None` for each.
        """
        if any(image is None for image in images):
            raise ValueError("An image is missing: every question needs one.")
        given = as_list(given) if is_many(given) else [given] * len(images)
        if wrong := [one for one in given if not isinstance(one, Mapping | None)]:
            raise ValueError(
                f"An image's cues are a dict, such as {{'ocr': ['STOP']}}, not {wrong[0]!r:.60}. Which cues to use is "
                "a setting, as in `processor.update(cues=['ocr'])`."
            )
        if len(given) != len(images):
            raise ValueError(f"Got cues for {len(given)} images, and {len(images)} images.")
        if not self.cues:
            if any(given):
                raise ValueError("This processor reads no cues. Switch them on, as in `update(cues=['ocr'])`.")
            return [{} for _ in images]
        if unknown := {name for one in given for name in one or ()} - self.cue_extractor.settings.keys():
            warnings.warn(
                f"There is no cue {unknown.pop()!r}, so it is not read. These are: {self.cues}.", stacklevel=2
            )
        if missing := [name for name in self.cues if name not in self.cue_extractor.names]:
            raise ValueError(f"The processor reads the {missing[0]} cue, which its {self.cue_extractor} does not give.")
        found = self.cue_extractor.extract(list(images), given, progress=progress)
        return [{name: cues[name] for name in self.cues} for cues in found]

    def prefetch(self, images: Sequence[Any], given: Any = None, *, progress: bool = False) -> list[Cues]:
        """Do now all the extracting that these images will need, and return what `find_cues` does."""
        return self.find_cues(images, given, progress=progress)

    def _own_config(self) -> dict[str, Any]:
        """The constructor's arguments besides the settings, and whatever else loading needs."""
        raise NotImplementedError

    def _save_parts(self, folder: Path) -> None:
        """Save the tokenizers and the image processor."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in self.setting_names() if name != "cue_settings"}
        name = type(self).__name__
        return {"processor_class": name, "auto_map": auto_map(processor=name), "qavit": self._own_config() | settings}

    def write_files(self, staging_directory: Path) -> None:
        """Write the settings and the parts' files into a staging directory, as a step of an atomic save."""
        self._save_parts(staging_directory)
        if self.extracts:
            self.cue_extractor.write_files(staging_directory, include_index="reference" in self.cues)
        config = json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"
        (staging_directory / PROCESSOR_NAME).write_text(config, encoding="utf-8")
        write_shim(staging_directory)
        hide_private_data(staging_directory)

    def save_pretrained(self, save_directory: Any, **kwargs: Any) -> list[str]:
        """Atomically save the settings and the parts' own files. With the reference cue, these include its index."""
        directory = Path(save_directory)
        destination = pop_destination(directory, kwargs)
        with stage_files(directory) as staging_directory:
            self.write_files(staging_directory)
            record_processor_save(self, directory, staging_directory)
        if destination:
            Upload(files.processor_files(directory)).send(destination)
        return [str(directory / PROCESSOR_NAME)]

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Replace a repository's processor alone, with the options of the model's `push_to_hub`."""
        with tempfile.TemporaryDirectory() as directory:
            self.write_files(Path(directory))
            return Upload(files.processor_files(Path(directory))).send(Destination(repo_id, **options))

    @classmethod
    def _read_saved(cls, name: Any, hub: dict[str, Any]) -> dict[str, Any]:
        """What `to_dict` saved at `name`, with the saved `cue_extractor` if there is one."""
        config = cls.get_processor_dict(name, **hub)[0]
        if "qavit" not in config or cls.generative != (config["qavit"]["host_type"] != CUE_MODEL):
            raise ValueError(
                f"{name} holds no {cls.__name__}, or its save was interrupted. Save one there with "
                "`processor.save_pretrained`."
            )
        saved = config["qavit"]
        if saved.get("cues") or not cls.generative:
            from qavit_hf.cues import CueExtractor

            saved["cue_extractor"] = CueExtractor.from_pretrained(name, **hub)
        return saved
