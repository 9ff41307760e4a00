"""The processors' settings."""

from dataclasses import dataclass, field, fields
from typing import Any

from qavit_hf.processing.padding import as_list
from qavit_hf.processing.tokenization import CLEANUPS


def check_counts(settings: Any, *names: str) -> None:
    for name in names:
        if not isinstance(value := getattr(settings, name), int) or value < 1:
            raise ValueError(f"{name} must be 1 or more, and a whole number, not {value!r}.")


@dataclass
class SharedSettings:
    """What a user may set in any of the processors. Each is saved with it.

    Attributes:
        max_question_tokens: A longer question is an error.
        allow_unknown_tokens: Accept characters that the tokenizer lacks. The model cannot read or write them.
        cues: The text about each image that the model reads too: any of `"ocr"`, `"objects"` and `"reference"`.
        max_cue_tokens: The cues' budget. What is over it is cut.
        cue_settings: By cue, changes to the settings of the `CueExtractor`, as in `{"objects": {"threshold": 0.5}}`.
    """

    max_question_tokens: int = 256
    allow_unknown_tokens: bool = False
    cues: list[str] = field(default_factory=list)
    max_cue_tokens: int = 256
    cue_settings: dict[str, dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        check_counts(self, "max_question_tokens", "max_cue_tokens")
        names = as_list(self.cues or [])
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"The `cues` setting takes names, such as ['ocr'], not {self.cues!r:.60}.")
        changes = self.cue_settings or {}
        if not isinstance(changes, dict) or not all(isinstance(change, dict) for change in changes.values()):
            raise ValueError(f"cue_settings takes a dict for each cue, by the cue's name, not {changes!r:.60}.")
        # Sorted, so that the order in which they are named does not change the prompt.
        self.cues = sorted(set(names))


@dataclass
class ProcessorSettings(SharedSettings):
    """The settings of `QAViTProcessor`: those of `SharedSettings`, where all cues share `max_cue_tokens`, and these.

    Attributes:
        prompt: The text around `{question}`; by default the host's request for a short answer.
        max_tiles: The most tiles for an image, the view of the whole included. `None` leaves it to the host.
        upscale: Whether a small image is enlarged to fill `max_tiles`.
        max_answer_tokens: A longer training answer is an error.
        question_cleanup: `"authors"` lower-cases and strips punctuation, as the QA-ViT authors' code does. As
            there, a caption's prompt (`brief=False`) is left alone.
    """

    prompt: str | None = None
    max_tiles: int | None = None
    upscale: bool = True
    max_answer_tokens: int = 256
    question_cleanup: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and "{question}" not in self.prompt:
            raise ValueError(f"The prompt must contain {{question}}, and {self.prompt!r} does not.")
        check_counts(self, "max_answer_tokens", *(() if self.max_tiles is None else ["max_tiles"]))
        if self.question_cleanup not in (None, *CLEANUPS):
            raise ValueError(f"Unknown question_cleanup {self.question_cleanup!r}. Use {', '.join(CLEANUPS)} or None.")


SETTINGS = tuple(setting.name for setting in fields(ProcessorSettings))


def with_tiling(settings: dict[str, Any]) -> dict[str, Any]:
    """Someone who names a number of tiles expects to get them, as from the stock processor."""
    return {"upscale": True} | settings if "max_tiles" in settings else settings
