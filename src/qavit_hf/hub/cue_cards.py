"""What a card says about cues, and about the cue model."""

from collections import Counter

from qavit_hf.hub.files import CUE_CONFIG, REFERENCE_INDEX
from qavit_hf.hub.record import Record

_PAPER = '"Enhancing Textual Cues in Multi-modal Transformers for VQA" (Liu et al., 2021)'


def describe_cue_model(record: Record) -> str:
    counts = Counter(record.members)
    if len(record.members) == 1:
        kind, members = "An answer classifier", ""
    else:
        kind = f"An ensemble of {len(record.members)} answer classifiers"
        shares = ", ".join(f"`{name}` {count}" for name, count in counts.items())
        members = f" The members' probabilities are averaged. Members for each cue: {shares}."
    return (
        f"{kind} made with qavit-hf, after {_PAPER}. A BERT reads the question, a detector's regions and at most one "
        f"textual cue, and scores a pool of {record.answers:,} answers. Unlike the paper's model, it has no Oscar "
        f"pretraining, and DETR stands in for VinVL.{members}"
    )


def describe_cues(record: Record) -> list[str]:
    if not record.cues and not record.members:
        return []
    cues = [f"cues ({', '.join(f'`{name}`' for name in record.cues)})"] if record.cues else []
    extracted = " and ".join([*(["regions"] if record.members else []), *cues])
    return [
        f"Its processor extracts {extracted} from each image, with the models that `{CUE_CONFIG}` names. "
        "Those have their own licences, and need the package's optional dependencies."
    ]


def cue_limits(record: Record) -> list[str]:
    limits = []
    if record.members:
        limits.append("It can give only the answers in its pool. `config.json` lists them, from the training data.")
    if record.cues:
        limits.append("Cues can be wrong, and text in an image can steer the answer.")
    if "reference" in record.cues:
        limits.append(
            f"The reference cue needs `{REFERENCE_INDEX}`, which holds training questions and answers and is published "
            "only on request. Without that file, build an index first; the scores here will not apply."
        )
    return limits
