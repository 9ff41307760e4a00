"""Writing a README without losing the user's text: an edited card keeps its edits, and its facts are updated."""

import re
from pathlib import Path

from qavit_hf.hub import cards
from qavit_hf.hub.files import README, processor_settings
from qavit_hf.hub.record import Record, Run

_HEADER = re.compile(r"\A---\n.*?^(?=---$)", re.DOTALL | re.MULTILINE)
_MODEL_INDEX = re.compile(r"^model-index:.*\n(?:[- ].*\n)*", re.MULTILINE)
_LICENCE_FIELD = re.compile(r"^license\w*: .*\n", re.MULTILINE)
_PART_ROW = re.compile(r"^(\| .*`[0-9a-f]{40}`) \| .*\|$", re.MULTILINE)
_TABLE_ROWS = r".*\n(?:\|.*\n)*\n?"
_RESULTS_TABLE = re.compile(rf"^\| Data \| Metric \| Score \| 95% interval {_TABLE_ROWS}", re.MULTILINE)
_TRAINING_SUMMARY = re.compile(
    rf"(?:{re.escape(cards.NO_TRAINING)}|These are the weights after step [\d,]+\.)\n{{0,2}}"
)
_TRAINING_TABLES = re.compile(rf"^\| (?:Task \| Source \| Examples|Setting \| Value) {_TABLE_ROWS}", re.MULTILINE)
_SCORE_LIMIT = re.compile(rf"{re.escape(cards.SCORE_LIMIT)}|{re.escape(cards.NO_SCORES)}")


def read_users_card(file: Path) -> bytes | None:
    """Return the content of a README that somebody wrote or edited."""
    content = file.read_bytes() if file.is_file() else b""
    return content if content.strip() and not cards.is_generated(content.decode(errors="replace")) else None


def write_card(directory: Path, record: Record, form: str, staging_directory: Path) -> None:
    """Stage the record and the card for `directory`, keeping the text that the user wrote in its README."""
    record.cues = (processor_settings(staging_directory) or processor_settings(directory)).get("cues", [])
    record.save(staging_directory)
    (staging_directory / README).write_bytes(build_card(read_users_card(directory / README), record, form))


def build_card(
    existing_card: bytes | None,
    record: Record | None,
    form: str,
    repo_id: str | None = None,
    revision: str | None = None,
) -> bytes:
    """Render a card, or update the generated statements in `existing_card`. One written from scratch is unchanged.

    Without a `record`, only the form and the usage section are updated. The other arguments are those of `render_card`.
    """
    generated = cards.render_card(record, form, repo_id, revision) if record else ""
    if existing_card is None:
        return generated.encode()
    text = original = existing_card.decode(errors="surrogateescape").replace("\r\n", "\n")
    markers = (cards.CHECKSUM_COMMENT.partition("{}")[0], cards.IN_DIRECTORY, cards.RESULTS_NOTE, *cards.FORMS.values())
    if not any(marker in text for marker in markers):
        return existing_card
    if record:
        text = _add_licences(_update_run(text, record.run or Run(""), generated), generated)
    for old_form, sentence in cards.FORMS.items():
        old_field, new_field = (f"base_model_relation: {cards.get_relation(name)}" for name in (old_form, form))
        text = text.replace(sentence, cards.FORMS[form]).replace(old_field, new_field)
    if repo_id:
        source = cards.format_source(repo_id, revision)
        text = text.replace('model="."', f"model={source}").replace(cards.IN_DIRECTORY, "")
        text = text.replace('from_pretrained(".")', f"from_pretrained({source})")
    if cards.is_generated(original):
        text = cards.append_checksum(text.rpartition(markers[0])[0])
    return existing_card if text == original else text.encode(errors="surrogateescape")


def _update_run(card: str, run: Run, generated: str) -> str:
    """Replace the scores and the training record in `card`, unless they are those of `run` already."""
    results, training = cards.render_results(run), cards.render_training(run)
    has_scores = bool(_RESULTS_TABLE.search(card)) or cards.SCORE_LIMIT in card or cards.RESULTS_NOTE in card
    lines = "\n".join([*results[2:], *training[1:]]).splitlines()
    if has_scores == bool(results) and all(line in card for line in lines):
        return card
    header = _get_header(card)
    body = _TRAINING_TABLES.sub("", card.removeprefix(header))
    # In a card without generated scores, a `model-index` is the user's.
    if header and (has_scores or not _MODEL_INDEX.search(header)):
        header = _MODEL_INDEX.sub("", header) + "".join(_MODEL_INDEX.findall(_get_header(generated)))
    body = _TRAINING_SUMMARY.sub(lambda _: "\n\n".join([*training[1:], ""]), body, count=1)
    body = _SCORE_LIMIT.sub(cards.SCORE_LIMIT if results else cards.NO_SCORES, body)
    body = _RESULTS_TABLE.sub(lambda _: "\n\n".join([*results[2:], ""]), body, count=1)
    if not results:
        body = body.replace(f"## Results\n\n{cards.RESULTS_NOTE}\n\n", "").replace(cards.RESULTS_NOTE, "")
    elif not _RESULTS_TABLE.search(body):
        body = body.replace("## Training\n", "\n\n".join([*results, "## Training\n"]), 1)
    return header + body


def _add_licences(card: str, generated: str) -> str:
    """Fill in the licences that were unknown when `card` was generated."""
    if (header := _get_header(card)) and not _LICENCE_FIELD.search(header):
        card = header + "".join(_LICENCE_FIELD.findall(_get_header(generated))) + card.removeprefix(header)
    for row in _PART_ROW.finditer(generated):
        card = card.replace(f"{row[1]} | {cards.UNKNOWN_LICENCE} |", row[0])
    return card


def _get_header(card: str) -> str:
    """Return the YAML front matter, without its closing delimiter."""
    return match[0] if (match := _HEADER.match(card)) else ""
