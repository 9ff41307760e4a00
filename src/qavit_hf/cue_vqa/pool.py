"""The answer pool: all that a cue model can say."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from qavit_hf.examples import Example


def pool_key(answer: str) -> str:
    """Equal for answers that differ only in case and spacing."""
    return " ".join(answer.casefold().split())


def answer_pool(examples: Iterable[Example], size: int) -> list[str]:
    """The `size` commonest answers, each in its commonest spelling. A question's annotators share one vote."""
    votes: dict[str, float] = defaultdict(float)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        for answer in example.answers if example.question is not None else ():
            votes[key := pool_key(answer)] += 1 / len(example.answers)
            spellings[key][answer.strip()] += 1
    if len(votes) < 2:
        raise ValueError(f"An answer pool needs two answers or more, and the data's questions have {len(votes)}.")
    ranked = sorted(votes, key=lambda key: (-round(votes[key], 6), key))[:size]
    return [spellings[key].most_common(1)[0][0] for key in ranked]
