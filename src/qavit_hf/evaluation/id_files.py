"""Read the question ids that make up a subset."""

import json
import os
from pathlib import Path

from ..data.text_files import TextFile


def read_ids(path: str | os.PathLike[str]) -> list[str]:
    """Read a `.json` list of ids, a VQAv2 questions file, or any other file with one id a line."""
    with TextFile.detect(Path(path)).open() as file:
        text = file.read()
    try:
        ids = json.loads(text) if Path(path).suffix.lower() == ".json" else [line.strip() for line in text.splitlines()]
        if isinstance(ids, dict) and "questions" in ids:
            ids = [question["question_id"] for question in ids["questions"]]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot read question ids from {path}: {error}") from error
    if not isinstance(ids, list) or not all(isinstance(value, str | int) for value in ids):
        raise ValueError(f"{path} must hold a JSON list of question ids, such as [34602, 34603].")
    return [str(value) for value in ids if value != ""]
