"""Choose questions by id or type."""

from collections.abc import Collection, Iterable, Sequence
from typing import Protocol


class _Question(Protocol):
    @property
    def id(self) -> str | int: ...
    @property
    def type(self) -> str | None: ...


def some_of(values: Iterable[object], limit: int = 10) -> str:
    """List the first few values for an error message."""
    values = list(values)
    return ", ".join(map(repr, values[:limit])) + (f" and {len(values) - limit} more" if len(values) > limit else "")


def select[Question: _Question](
    questions: Sequence[Question], *, ids: Collection[str | int] | None = None, types: Collection[str] | None = None
) -> list[Question]:
    """Keep, in order, the questions that have one of the ids and one of the types.

    Ids are compared as text, so 7 selects "7". An id or type that no question has is an error.
    """
    chosen = list(questions)
    for attribute, values in (("id", ids), ("type", types)):
        if values is None:
            continue
        wanted = {values} if isinstance(values, str) else set(map(str, values))
        known = dict.fromkeys(str(value) for row in questions if (value := getattr(row, attribute)) is not None)
        if unknown := sorted(wanted - known.keys()):
            raise ValueError(
                f"No question has the {attribute} {some_of(unknown)}. The data has {some_of(known) or 'none'}."
            )
        chosen = [row for row in chosen if str(getattr(row, attribute)) in wanted]
    if not chosen:
        raise ValueError("There are no questions to score" + (" in this selection." if questions else "."))
    return chosen
