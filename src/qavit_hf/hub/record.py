"""The facts behind a card. They are saved beside the model, so that a push can write the card for its repository."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from qavit_hf.hub.files import read_json
from qavit_hf.hub.licences import Licence, fetch_licence, read_local_licence
from qavit_hf.hub.shim import CUE_MODEL

RECORD_NAME = "qavit_card.json"


@dataclass
class Part:
    """A pretrained part. A local one has no `name` or `revision`, and `licence` is `None` where it was not found."""

    role: str
    name: str | None
    revision: str | None
    licence: Licence | None


@dataclass
class TrainingTask:
    """`examples` is `None` for a stream."""

    name: str
    hub_id: str | None
    examples: int | None
    share: float


@dataclass
class Result:
    name: str
    hub_id: str | None
    metric: str
    score: float
    interval: tuple[float, float] | None
    questions: int


@dataclass
class Run:
    """How some weights were trained and what they scored.

    Attributes:
        weights: Identifies those weights.
        metadata: Fields of the card's header that the user gave.
    """

    weights: str
    steps: int = 0
    tasks: list[TrainingTask] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class Record:
    """All that a card says about a model. It holds no path and no example.

    Attributes:
        cues: Those that its processor extracts.
        members: For a cue model, each member's cue.
        answers: For a cue model, the size of its pool.
    """

    host_type: str | None
    fusion: str
    fusion_layers: list[int]
    question_encoder: str
    parts: list[Part]
    run: Run | None = None
    converted: bool = False
    cues: list[str] = field(default_factory=list)
    members: list[str] = field(default_factory=list)
    answers: int = 0

    @classmethod
    def of(cls, config: dict[str, Any], run: Run | None = None) -> Self:
        """The record of a model with this config. A vision model has no `host_type`."""
        parts = []
        for role, source in config.get("base_models", {}).items():
            name, revision = source["name"], source["revision"]
            parts.append(Part(role, name if revision else None, revision, read_local_licence(name, revision)))
        if config.get("model_type") == CUE_MODEL:
            answers = len(config["id2label"])
            return cls(CUE_MODEL, "none", [], "", parts, run, members=config["members"], answers=answers)
        host_type = (config.get("host_config") or {}).get("model_type")
        fusion = config["fusion"], config["fusion_layers"], config["question_encoder"]
        return cls(host_type, *fusion, parts, run, bool(config.get("converted")))

    def complete_licences(self, token: Any) -> None:
        """Fetch from the Hub the licences that were not available locally when the model was saved."""
        for part in self.parts:
            if not part.licence and part.name:
                part.licence = fetch_licence(part.name, part.revision, token)

    def save(self, folder: Path) -> None:
        (folder / RECORD_NAME).write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        if not (saved := read_json(folder / RECORD_NAME)):
            return None
        try:
            if run := saved["run"]:
                tasks, results = [TrainingTask(**t) for t in run["tasks"]], [Result(**r) for r in run["results"]]
                run = Run(**run | {"tasks": tasks, "results": results})
            saved.update(parts=[Part(**part) for part in saved["parts"]], run=run)
            return cls(**saved)
        except (KeyError, TypeError) as error:
            raise ValueError(f"Cannot read {folder / RECORD_NAME} ({error}). Delete it to go on without.") from None


def saved_run(folder: Path) -> Run | None:
    record = Record.load(folder)
    return record.run if record else None


def readable_run(folder: Path) -> Run | None:
    """A damaged record must not keep a model from loading or saving."""
    try:
        return saved_run(folder)
    except (OSError, ValueError):
        return None


def public_name(name: str) -> str:
    """A task's name on one line. One that is a path or a URL keeps only its last part."""
    name = " ".join("".join(character if character.isprintable() else " " for character in name).split())
    # A URL's query, fragment and login can hold a secret, and a name may be just the end of a URL.
    if url := re.match(r"[\w+]+://(?:[^/?#]*@)?([^?#]*)", name):
        name = url[1].rstrip("/").rpartition("/")[2]
    name = re.sub(r"\?[^\s=]+=.*", "", name)
    path = PureWindowsPath(name)
    is_path = path.anchor or name.startswith(("~", ".")) or len(path.parts) > 2
    return (path.name if is_path else name) or "data"
