"""The training loss. Hosts disagree on who divides by the accumulated token count, so none of theirs is used."""

from torch import Tensor
from torch.nn import functional

from qavit_hf.hardware import check_tensor

IGNORE = -100


def token_weights(labels: Tensor, answer_weights: Tensor | None) -> Tensor:
    """How much each answer counts: its tokens, times its weight."""
    tokens = (labels != IGNORE).sum(1).float()
    return tokens if answer_weights is None else tokens * answer_weights.to(tokens)


def answer_losses(logits: Tensor, labels: Tensor, answer_weights: Tensor | None) -> Tensor:
    """Each answer's weighted sum of token losses. `logits` and `labels` are already aligned."""
    labels = labels.to(logits.device)
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    losses = losses.view_as(labels).sum(1)
    return losses if answer_weights is None else losses * answer_weights.to(losses)


def mean_loss(losses: Tensor, labels: Tensor, answer_weights: Tensor | None, count: Tensor | float | None) -> Tensor:
    """The answers' losses over `count`, which by default is the weighted number of tokens in `labels`."""
    count = token_weights(labels, answer_weights).sum() if count is None else count
    count = count.to(losses).squeeze().clamp(min=1e-12) if isinstance(count, Tensor) else max(count, 1e-12)
    return losses.sum() / count


def align(logits: Tensor, labels: Tensor, decoder_only: bool) -> tuple[Tensor, Tensor]:
    """Pair each prediction with its label. A decoder's logits may cover only the end of its sequence."""
    if not decoder_only:
        return logits, labels
    targets = labels[:, labels.shape[1] - logits.shape[1] + 1 :]
    if logits.shape[1] < labels.shape[1]:
        is_complete = (targets != IGNORE).sum() == (labels != IGNORE).sum()
        check_tensor(is_complete, "`logits_to_keep` leaves out the logits of labelled tokens.")
    return logits[:, :-1], targets
