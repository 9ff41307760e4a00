"""One self-contained HTML page with the pictures on which two evaluations disagree."""

import base64
import io
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from ..data import load_examples
from ..images import load_image
from .comparison import Comparison, gain
from .results import Prediction, write_whole

_PICTURE_SIZE = (720, 720)
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Where two evaluations disagree</title>
<style>
  :root { color-scheme: light dark; }
  body { font: 16px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
  body { overflow-wrap: anywhere; }
  .summary, td { white-space: pre-wrap; }
  article { display: flex; flex-wrap: wrap; gap: 1.5rem; padding: 1.5rem 0; border-top: 1px solid #8886; }
  figure { flex: 0 1 26rem; margin: 0; }
  @media (min-width: 52rem) { figure { position: sticky; top: 1rem; align-self: start; } }
  img { max-width: 100%; }
  figcaption, small { opacity: 0.75; font-size: 0.85rem; font-weight: normal; }
  .questions { flex: 1 1 20rem; }
  table { width: 100%; border-collapse: collapse; margin-bottom: 1.25rem; }
  caption { text-align: start; font-weight: 600; padding: 0 0.5rem 0.25rem; }
  th, td { padding: 0.2rem 0.5rem; text-align: start; vertical-align: top; }
  th { width: 6rem; font-weight: normal; opacity: 0.75; }
  .score { width: 3rem; text-align: end; font-variant-numeric: tabular-nums; }
  .better { background: #2da44e33; font-weight: 600; }
</style>
<h1>Where two evaluations disagree</h1>
"""


def write_comparison_page(
    comparison: Comparison, path: str | os.PathLike[str], *, data: Any = None, limit: int = 200
) -> None:
    """Write the page, with the pictures inside it and the largest gaps in score first.

    Args:
        data: The evaluated data, as `load_examples` takes it. Needed if its images are not files, or have moved.
        limit: The most questions to show.
    """
    if limit < 1:
        raise ValueError(f"limit must be at least 1, got {limit}.")
    disagreements = comparison.disagreements
    by_image = defaultdict(list)
    for a, b in disagreements[:limit]:
        by_image[a.image_index].append((a, b))
    sources = {str(a.id): a.image for (a, _), *_ in by_image.values()}
    if data is not None:
        examples = load_examples(data, prefer_split="validation")
        sources |= {str(example.id): example.image for example in examples if str(example.id) in sources}
    pictures = [_picture(source) for source in sources.values()]
    if missing := pictures.count(None):
        warnings.warn(
            f"{missing} of {len(pictures)} pictures could not be read. Give the evaluated data with --data (data=).",
            stacklevel=2,
        )

    parts = [_HEAD, f'<p class="summary">{escape(str(comparison))}</p>\n']
    if len(disagreements) > limit:
        parts.append(f"<p>These are the {limit} with the largest gaps in score.</p>\n")
    for picture, pairs in zip(pictures, by_image.values(), strict=True):
        name = escape(os.path.basename(pairs[0][0].image or ""))
        parts += [
            f"<article><figure>{picture or '<p>The picture is not available.</p>'}",
            f'<figcaption>{name}</figcaption></figure><div class="questions">',
            *(_question(a, b) for a, b in pairs),
            "</div></article>\n",
        ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_whole(Path(path), [*parts, "</html>\n"])


def _picture(source: Any) -> str | None:
    if source is None:
        return None
    try:
        image = load_image(source).copy()
    except (OSError, ValueError):
        return None
    image.thumbnail(_PICTURE_SIZE)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=85)
    address = "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
    return f'<img alt="The image asked about" src="{address}">'


def _question(a: Prediction, b: Prediction) -> str:
    rows = [_answer("A", a, gain(a, b) < 0), _answer("B", b, gain(a, b) > 0)]
    if a.references:
        rows.append(f'<tr><th>References</th><td colspan="2" dir="auto">{escape(_tally(a.references))}</td></tr>')
    title = f"<bdi>{escape(a.question)}</bdi> <small>id {escape(str(a.id))}</small>"
    return f"<table><caption>{title}</caption>{''.join(rows)}</table>"


def _answer(run: str, row: Prediction, better: bool) -> str:
    opening = '<tr class="better">' if better else "<tr>"
    text = escape(row.prediction) or "<small>no answer</small>"
    score = "" if row.score is None else f"{row.score:.2f}"
    return f'{opening}<th>{run}</th><td dir="auto">{text}</td><td class="score">{score}</td></tr>'


def _tally(references: Sequence[str]) -> str:
    return "\n".join(text if count == 1 else f"{text} (×{count})" for text, count in Counter(references).most_common())
