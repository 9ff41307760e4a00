"""Callbacks for `generate`: recording the probabilities of tokens, and stopping at a string."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, StoppingCriteria

# `generate` applies none of these to the logits before it calls a custom logits processor.
_SCORE_PRESERVING_SETTINGS = {
    *("max_new_tokens", "max_length", "max_time", "stop_strings", "tokenizer", "streamer", "synced_gpus"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "logits_processor"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("num_beams", "num_return_sequences", "length_penalty", "early_stopping"),
    *("use_cache", "cache_implementation", "output_attentions", "output_hidden_states", "question_strength"),
    *("transformers_version", "_from_model_config"),
}
_NEUTRAL_SETTINGS = [("repetition_penalty", 1.0), ("min_length", 0), ("no_repeat_ngram_size", 0)]


def has_raw_scores(settings: Mapping[str, object]) -> bool:
    """Return whether a custom logits processor receives the model's own distribution, once for each step."""
    return all(item[0] in _SCORE_PRESERVING_SETTINGS or item in _NEUTRAL_SETTINGS for item in settings.items())


class TokenScoreRecorder:
    """Retains the log-probabilities of each step's candidate tokens, instead of those of the whole vocabulary."""

    def __init__(self) -> None:
        self._log_probabilities = torch.empty(0)
        self._steps: list[tuple[Tensor, Tensor]] = []

    def read_scores(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """A logits processor that changes nothing."""
        self._log_probabilities = scores.log_softmax(-1)
        return scores

    def read_candidates(self, input_ids: Tensor, scores: object, **kwargs: object) -> Tensor:
        """A stopping criterion that stops nothing. Beam search calls it with every candidate sequence."""
        self.add_step(self._log_probabilities, input_ids[:, -1].clone())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def add_step(self, log_probabilities: Tensor, candidates: Tensor) -> None:
        """Record `(row_count, vocab_size)` values for the token ids `candidates`, each of which may follow any row."""
        self._steps.append((candidates, log_probabilities[:, candidates.clamp(min=0)]))

    def gather_log_probabilities(self, tokens: Tensor, beam_indices: Tensor | None) -> Tensor:
        """Return the log-probability of each of the generated `(sequence_count, length)` tokens."""
        columns, rows = [], torch.arange(len(tokens), device=tokens.device)
        for step, (selected, (candidates, values)) in enumerate(zip(tokens.T, self._steps, strict=False)):
            rows = rows if beam_indices is None else beam_indices[:, step].clamp(min=0).long()
            columns.append(values[rows, (selected[:, None] == candidates).int().argmax(1)])
        return torch.stack(columns, dim=1)


class TextStoppingCriteria(StoppingCriteria):
    """Stops a row once its text from token index `start` contains one of the strings `until`.

    `stop_strings` would reject a string that no token can spell, such as a blank line for T5.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, until: Sequence[str], start: int) -> None:
        self.tokenizer, self.until, self.start = tokenizer, until, start

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: object) -> Tensor:
        texts = self.tokenizer.batch_decode(input_ids[:, self.start :], skip_special_tokens=True)
        is_done = [any(string in text.lstrip() for string in self.until) for text in texts]
        return torch.tensor(is_done, device=input_ids.device)


def truncate_text(text: str, until: Sequence[str]) -> str:
    """Return the text before the first of the `until` strings."""
    return text[: min((text.index(string) for string in until if string in text), default=None)].strip()
