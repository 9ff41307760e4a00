"""The cue model: one member, or an ensemble of them."""

import math
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, initialization
from transformers.utils import ModelOutput

from qavit_hf.checkpoints.options import check_weights
from qavit_hf.checkpoints.pretrained import remember_checkpoint
from qavit_hf.cue_vqa.configuration import NO_CUE, CueVQAConfig
from qavit_hf.cue_vqa.member import CueVQAMember
from qavit_hf.cue_vqa.processing import CueVQAProcessor
from qavit_hf.data import Examples
from qavit_hf.fingerprint import hash_tensors
from qavit_hf.fusion.trunk import TrunkCache
from qavit_hf.hub.publishable import Publishable
from qavit_hf.hub.record import readable_run
from qavit_hf.loss import IGNORE, answer_losses, mean_loss
from qavit_hf.model.generation import Answer, Options


@dataclass
class CueVQAOutput(ModelOutput):
    """The ensemble's scores, and its members'.

    Attributes:
        loss: The mean of the members' own losses, so that each learns to answer alone.
        logits: `(batch, answers)`, the logarithm of the members' mean probability.
        member_logits: `(members, batch, answers)`.
        answer_losses: Each row of `labels`' weighted loss.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    member_logits: Tensor | None = None
    answer_losses: Tensor | None = None


class CueVQAForQuestionAnswering(Publishable, PreTrainedModel):
    """Scores a pool of answers with one member, or with the mean of several. `build_cue_model` makes one.

    The members share BERT's word embeddings, which are frozen, and nothing else.
    """

    config_class = CueVQAConfig
    input_modalities = ("image", "text")
    accepts_loss_kwargs = True
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["CueVQAMember"]

    def __init__(self, config: CueVQAConfig) -> None:
        super().__init__(config)
        if config.text_config is None:
            raise ValueError("CueVQAConfig needs a `text_config`. `build_cue_model` makes a model with one.")
        self.word_embeddings = nn.Embedding(config.text_config.vocab_size, config.text_config.hidden_size)
        self.members = nn.ModuleList(CueVQAMember(config) for _ in config.members)
        self.post_init()
        self.word_embeddings.requires_grad_(False)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            initialization.normal_(module.weight, std=self.config.text_config.initializer_range)
        elif isinstance(module, nn.LayerNorm):
            initialization.ones_(module.weight)
        if isinstance(module, nn.Linear | nn.LayerNorm):
            initialization.zeros_(module.bias)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.word_embeddings

    def trained_modules(self) -> list[nn.Module]:
        """The modules that train in full."""
        return [self.members]

    def get_parameter_groups(self) -> dict[str, list[nn.Module]]:
        """Return the modules that did not come from BERT, which have the projector's learning rate."""
        return {"projector": [module for m in self.members for name, module in m.named_children() if name != "bert"]}

    def initialize_training(self, args: object, processor: CueVQAProcessor, tasks: Mapping[str, object]) -> None:
        """Report the training questions that have no answer in the pool."""
        for name, task in tasks.items():
            if isinstance(task, Examples):
                unmatched_count = sum(
                    all(processor.label(answer) == IGNORE for answer in example.answers) for example in task
                )
                if unmatched_count == len(task):
                    raise ValueError(f"No answer of {name!r} is in the model's pool. Make a new model from this data.")
                if unmatched_count:
                    warnings.warn(
                        f"{unmatched_count:,} of the {len(task):,} questions of {name!r} have no answer in the "
                        f"model's pool of {len(processor.answers):,}, and add nothing to the loss.",
                        stacklevel=3,
                    )

    def prepare_for_training(self) -> None:
        self.float()

    def prepare_for_inference(self) -> None:
        self.eval()

    def disable_host_dropout(self) -> AbstractContextManager[None]:
        """There is no frozen host: BERT trains, with its dropout."""
        return nullcontext()

    def create_trunk_cache(self, training: bool = False) -> TrunkCache:
        return TrunkCache(0)

    def precompute_inputs(self, inputs: Mapping[str, Tensor], cache: TrunkCache | None) -> dict[str, Any]:
        return {}

    @torch.no_grad()
    def predict_answers(
        self, processor: CueVQAProcessor, inputs: Mapping[str, Tensor], brief: bool, top_k: int, options: Options
    ) -> list[list[Answer]]:
        """Return the `top_k` likeliest answers of the pool for each row of `inputs`."""
        if names := [name for name, value in options.items() if value is not None and name != "synced_gpus"]:
            raise ValueError(f"A cue model picks its answers from a pool, so `{names[0]}` does not apply.")
        scores, labels = self(**inputs).logits.softmax(-1).topk(min(int(top_k), self.config.num_labels))
        return [
            [Answer(self.config.id2label[label], score) for score, label in zip(*row, strict=True)]
            for row in zip(scores.tolist(), labels.tolist(), strict=True)
        ]

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        region_features: Tensor,
        region_boxes: Tensor,
        region_mask: Tensor,
        labels: Tensor | None = None,
        answer_index: Tensor | None = None,
        answer_weights: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
        return_dict: bool | None = None,
        **cues: Tensor,
    ) -> CueVQAOutput:
        """Run the model on the processor's tensors.

        Args:
            input_ids: The questions.
            region_features: `(batch, regions, config.region_width)`.
            region_boxes: `(batch, regions, 4)`: left, top, right and bottom, as shares of the image's sides.
            labels: For each answer, its place in the pool, or -100 if it has none.
            answer_index: For each row of `labels`, its question, where questions have several answers.
            answer_weights: For each row of `labels`, its weight. A question's rows make up its soft target.
            num_items_in_batch: What to divide the summed loss by; by default the weight of the batch's labels.
            cues: `<cue>_input_ids` and `<cue>_attention_mask` for each cue in `config.cues`. The mask of a row
                whose cue is absent is all zeros, which hides it in every attention layer.
        """
        if unknown := [name for name in cues if not name.endswith(("_input_ids", "_attention_mask"))]:
            raise TypeError(f"The cue model takes no argument {unknown[0]!r}.")
        texts = {NO_CUE: (input_ids, attention_mask)}
        for name in self.config.cues:
            if f"{name}_input_ids" not in cues:
                raise ValueError(f"This model reads the {name} cue, so its processor needs cues={self.config.cues}.")
            parts = zip(texts[NO_CUE], (cues[f"{name}_input_ids"], cues[f"{name}_attention_mask"]), strict=True)
            ids, mask = (torch.cat(pair, dim=1) for pair in parts)
            texts[name] = ids, mask
        read = {
            name: (self.word_embeddings(ids.to(self.device)), torch.cat([mask, region_mask], 1).bool().to(self.device))
            for name, (ids, mask) in texts.items()
        }
        regions = [tensor.to(self.device, self.dtype) for tensor in (region_features, region_boxes)]
        members = zip(self.members, self.config.members, strict=True)
        logits = torch.stack([member(*read[name], input_ids.shape[1], *regions) for member, name in members]).float()

        loss = losses = None
        if labels is not None:
            if labels.is_floating_point():
                raise ValueError("`labels` holds places in the pool. Give soft targets as `answer_weights`.")
            labels, rows = labels.view(-1, 1), slice(None) if answer_index is None else answer_index
            losses = torch.stack([answer_losses(one[rows, None], labels, answer_weights) for one in logits]).mean(0)
            loss = mean_loss(losses, labels, answer_weights, num_items_in_batch)
        output = CueVQAOutput(
            loss=loss,
            logits=logits.log_softmax(-1).logsumexp(0) - math.log(len(logits)),
            member_logits=logits,
            answer_losses=None if losses is None else losses.detach(),
        )
        return output.to_tuple() if return_dict is False else output

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """Load a checkpoint, as in transformers. A weight that it lacks is an error."""
        model, report = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
        check_weights(name, report["missing_keys"], ())
        model.word_embeddings.requires_grad_(False)
        if name and (run := readable_run(Path(name, kwargs.get("subfolder") or ""))):
            # Release 0.1 stored another digest of the same weights.
            model.training_run = replace(run, weights=model.hash_trained_weights())
        return remember_checkpoint((model, report) if output_loading_info else model, name, kwargs)

    def compute_answer_losses(self, outputs: Any, labels: Tensor, answer_weights: Tensor | None) -> Tensor:
        """Return each answer's weighted loss, given the result of `forward` with these `labels`."""
        return outputs.answer_losses

    def hash_trained_weights(self) -> str:
        return hash_tensors(self.named_parameters())

    def _save_weights(self, *args: Any, **kwargs: Any) -> None:
        # Under BERT's legacy names, the Trainer would not find the norms on resuming.
        kwargs.setdefault("save_original_format", False)
        super()._save_weights(*args, **kwargs)

    def check_processor(self, processor: Any) -> None:
        super().check_processor(processor)
        if processor is not None and (
            processor.answers != self.config.answers or set(self.config.cues) - set(processor.cues)
        ):
            raise ValueError(
                f"The model needs its own processor, with its answer pool and the cues {self.config.cues}."
            )
