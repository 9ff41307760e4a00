"""The model card: Hub metadata, then the text."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml

from qavit_hf.hub.cue_cards import cue_limits, describe_cue_model, describe_cues
from qavit_hf.hub.record import Record, Result, Run
from qavit_hf.hub.shim import install_advice

_TASK = "visual-question-answering"
_PAPER = "[Question Aware Vision Transformer for Multimodal Reasoning](https://arxiv.org/abs/2402.05472)"
CHECKSUM_COMMENT = "<!-- qavit-hf rewrites this card until you edit it. Checksum: {} -->\n"
_BODY_AND_CHECKSUM = re.compile("(.*)" + re.escape(CHECKSUM_COMMENT.strip()).replace(r"\{\}", r"(\w+)"), re.DOTALL)

_FUSIONS = {
    "residual": "Its vision encoder reads the question through `residual` fusion, a variant of the paper's method",
    "paper": "Its vision encoder reads the question through the paper's fusion",
    "none": "This is the question-blind baseline: its vision encoder does not read the question",
}
_ENCODERS = {
    "encoder": "the language model's encoder",
    "embeddings": "the language model's embeddings",
    "model": "a text encoder",
}
FORMS = {
    "full": "This is a full checkpoint: it holds every weight.",
    "small": "This is a small checkpoint: it holds the trained weights, and loading it fetches the parts below.",
    "adapter": "This is a peft adapter: loading it fetches the base model that its config names.",
}

UNKNOWN_LICENCE = "Not found"
RESULTS_NOTE = "Measured on these weights by the trainer. Scores are on 0..1, or unscaled CIDEr."
NO_TRAINING = "This save has no record of how these weights were trained, or whether they were."
SCORE_LIMIT = "The scores say little about other data, and are optimistic if they chose these weights."
NO_SCORES = "No evaluation of these weights is on record."

IN_DIRECTORY = " Then, in this folder:"
_CONVERTED = (
    "Its weights come from a checkpoint of [the authors' code](https://github.com/amazon-science/QA-ViT), converted "
    "with `qavit convert`. The credit for that training goes to the checkpoint's makers, and their terms apply too."
)

_ANSWERING = """import qavit_hf  # registers the model and the pipeline
from transformers import pipeline

vqa = pipeline("visual-question-answering", model={source})
print(vqa(image="photo.jpg", question="What is in the picture?"))"""
_ENCODING = """import qavit_hf  # registers the model
from transformers import AutoModel, AutoProcessor

tower = AutoModel.from_pretrained({source})
processor = AutoProcessor.from_pretrained({source})
print(tower(**processor(images="photo.jpg", text="What is in the picture?")).last_hidden_state.shape)"""


def render_card(record: Record, form: str, repo_id: str | None = None, revision: str | None = None) -> str:
    """The card of a repository or, with no `repo_id`, of a local folder. `form` is as `form_of` gives it."""
    run = record.run or Run("")
    hosts = [part.name.split("/")[-1] for part in record.parts if part.name and part.role != "question_encoder"]
    default = f"Question-aware {' + '.join(hosts) or record.host_type or 'vision encoder'}"
    default = "Textual-cue VQA" if record.members else default
    title = run.metadata.get("model_name") or (repo_id.split("/")[-1] if repo_id else default)
    header = yaml.safe_dump(_metadata(record, run, form, title), sort_keys=False, allow_unicode=True, width=10_000)
    sections = [
        f"---\n{header}---",
        f"# {_text(title)}",
        *_summary(record, form),
        *_usage(record, repo_id, revision),
        *render_results(run),
        *render_training(run),
        *_limits(record, run),
    ]
    return append_checksum("\n\n".join(sections) + "\n\n")


def append_checksum(body: str) -> str:
    """Mark `body` as generated, for `is_generated`."""
    return body + CHECKSUM_COMMENT.format(_checksum(body))


def is_generated(card: str) -> bool:
    """Whether `render_card` wrote this, and nobody has edited it since."""
    match = _BODY_AND_CHECKSUM.fullmatch(card.replace("\r\n", "\n").strip())
    return match is not None and _checksum(match[1]) == match[2]


def _checksum(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()[:12]


def format_source(repo_id: str | None, revision: str | None) -> str:
    return json.dumps(repo_id or ".") + (f", revision={json.dumps(revision)}" if revision else "")


def get_relation(form: str) -> str:
    return "finetune" if form == "full" else "adapter"


def _metadata(record: Record, run: Run, form: str, title: str) -> dict[str, Any]:
    given = {key: value for key, value in run.metadata.items() if key != "model_name"}
    bases = list(dict.fromkeys(part.name for part in record.parts if part.name))
    tags = ["qavit", *([] if record.members else ["question-aware"]), *(["textual-cues"] if record.cues else [])]
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": record.host_type and _TASK,
        **({} if "license" in given else _shared_licence(record)),
        "base_model": bases,
        # Left to guess, the Hub takes a model with several bases for a merge.
        "base_model_relation": bases and get_relation(form),
        "datasets": list(dict.fromkeys(task.hub_id for task in run.tasks if task.hub_id)),
        **given,
        "tags": list(dict.fromkeys([*tags, *given.get("tags", [])])),
        "model-index": [{"name": title, "results": list(map(_index_entry, run.results))}] if run.results else None,
    }
    return {key: value for key, value in metadata.items() if value}


def _shared_licence(record: Record) -> dict[str, str]:
    """The licence on which the parts agree. A part whose card was out of reach might not."""
    licences = [part.licence for part in record.parts]
    stated = [licence for licence in licences if licence]
    return stated[0] if stated and None not in licences and all(one == stated[0] for one in stated) else {}


def _index_entry(result: Result) -> dict[str, Any]:
    kind = result.hub_id or re.sub(r"[^a-z0-9]+", "-", result.name.lower()).strip("-") or "custom"
    return {
        "task": {"type": "image-to-text" if result.metric.startswith("cider") else _TASK},
        "dataset": {"name": result.name, "type": kind},
        "metrics": [{"type": result.metric, "value": round(result.score, 4)}],
    }


def _describe(record: Record) -> str:
    kind = "A vision-language model" if record.host_type else "An image encoder"
    fusion = _FUSIONS.get(record.fusion, f"Its vision encoder reads the question through `{record.fusion}` fusion")
    if record.fusion != "none":
        layers = ", ".join(map(str, record.fusion_layers))
        fusion += f", in layers {layers}. The question is encoded by {_ENCODERS[record.question_encoder]}"
    return f"{kind} made with qavit-hf, after {_PAPER} (Ganz et al., CVPR 2024). {fusion}."


def _summary(record: Record, form: str) -> list[str]:
    rows = []
    for part in record.parts:
        licence = part.licence and part.licence.get("license_name", part.licence["license"])
        licence = _text(licence or (UNKNOWN_LICENCE if part.licence is None else "None stated"))
        name, revision = (f"`{part.name}`", f"`{part.revision}`") if part.name else ("A local folder", "")
        rows.append([part.role.replace("_", " ").capitalize(), name, revision, licence])
    return [
        describe_cue_model(record) if record.members else _describe(record),
        *describe_cues(record),
        *([_CONVERTED] if record.converted else []),
        FORMS[form],
        *_table(["Part", "Pretrained model", "Revision", "Licence"], rows),
    ]


def _usage(record: Record, repo_id: str | None, revision: str | None) -> list[str]:
    snippet = (_ANSWERING if record.host_type else _ENCODING).format(source=format_source(repo_id, revision))
    return [
        "## Use",
        f"This model needs the qavit-hf package. {install_advice()}" + ("" if repo_id else IN_DIRECTORY),
        f"```python\n{snippet}\n```",
    ]


def render_results(run: Run) -> list[str]:
    if not run.results:
        return []
    rows = [
        [
            _text(result.name),
            f"`{result.metric}`",
            f"{result.score:.4f}",
            "{:.4f} to {:.4f}".format(*result.interval) if result.interval else "",
            f"{result.questions:,}",
        ]
        for result in run.results
    ]
    table = _table(["Data", "Metric", "Score", "95% interval", "Questions"], rows)
    return ["## Results", RESULTS_NOTE, *table]


def render_training(run: Run) -> list[str]:
    if not run.steps:
        return ["## Training", NO_TRAINING]
    tasks = [
        [
            _text(task.name),
            f"`{task.hub_id}`" if task.hub_id else "Local data",
            "A stream" if task.examples is None else f"{task.examples:,}",
            f"{task.share:.0%}",
        ]
        for task in run.tasks
    ]
    settings = [[f"`{name}`", _text(_plain(value))] for name, value in run.settings.items()]
    return [
        "## Training",
        f"These are the weights after step {run.steps:,}.",
        *_table(["Task", "Source", "Examples", "Share of draws"], tasks),
        *_table(["Setting", "Value"], settings),
    ]


def _limits(record: Record, run: Run) -> list[str]:
    limits = ["It inherits the biases, the language coverage and the licence terms of its pretrained parts and data."]
    if record.fusion != "none":
        limits.append("Image features depend on the question, so they cannot be cached by image alone.")
    if record.host_type:
        limits.append(
            "It answers even when the image does not show the answer. `score` is not a calibrated confidence."
        )
    limits += cue_limits(record)
    limits.append(SCORE_LIMIT if run.results else NO_SCORES)
    return ["## Limits", "\n".join(f"- {limit}" for limit in limits)]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return ["\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines])] if lines else []


def _plain(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_plain, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _text(text: str) -> str:
    """Make `text` show as it is, and not as Markdown, HTML, a link or a formula."""
    return re.sub(r"[\\`*_\[\]<>|&$~#!:@]|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))
