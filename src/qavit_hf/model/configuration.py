"""Configs of the question-aware models."""

import math
from collections.abc import Sequence
from typing import Any

from transformers import AutoConfig

from qavit_hf.fusion.layers import FUSIONS
from qavit_hf.fusion.towers import get_tower_spec, resolve_fusion_layers
from qavit_hf.hosts import get_host
from qavit_hf.hub.private_data import PublicSources
from qavit_hf.hub.shim import InstalledCode, auto_map
from qavit_hf.nested_config import NestedConfig

FORMAT_VERSION = 1
QUESTION_ENCODERS = ("encoder", "embeddings", "model")


def check_format(version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"This checkpoint has format version {version}, and this qavit-hf reads up to version {newest}. "
            "Upgrade qavit-hf."
        )


def check_strength(strength: float) -> None:
    if not math.isfinite(strength) or strength < 0:
        raise ValueError(f"question_strength must be 0 or more, not {strength}.")


class FusionConfig(InstalledCode, NestedConfig):
    """The settings that both models share.

    Args:
        fusion: `"residual"`, `"paper"` or `"none"`.
        fusion_layers: `"late"`, `"early"`, `"sparse"`, `"all"` or layer indices. Stored as indices.
        question_encoder: The language model's `"encoder"` or `"embeddings"`, or a separate `"model"`.
        question_strength: Scales the question's effect on the tower; 0 switches it off.
        fixed_prompt_ids: Tokens that the tower gets in place of every question: the paper's control.
        embedding_update_rank: Rank of a trained update to the embeddings of the tower's question; 0 for none.
        embedding_update_alpha: That update is scaled by alpha over rank, as in LoRA.
        train_tower: Whether the tower's own weights train.
    """

    def __init__(
        self,
        parts: dict[str, Any],
        fusion: str = "residual",
        fusion_layers: str | Sequence[int] = "late",
        question_encoder: str | None = None,
        question_strength: float = 1.0,
        fixed_prompt_ids: list[int] | None = None,
        embedding_update_rank: int = 0,
        embedding_update_alpha: float = 32.0,
        train_tower: bool = False,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        check_format(format_version, FORMAT_VERSION)
        if fusion not in FUSIONS:
            raise ValueError(f"Unknown fusion {fusion!r}. Use one of {', '.join(FUSIONS)}.")
        if question_encoder not in (None, *QUESTION_ENCODERS):
            raise ValueError(f"Unknown question encoder {question_encoder!r}. Use one of {QUESTION_ENCODERS}.")
        check_strength(question_strength)
        super().__init__(parts, **kwargs)
        self.auto_map = auto_map(self.model_type)
        self.format_version = format_version
        self.fusion = fusion
        self.fusion_layers = fusion_layers
        self.question_encoder = question_encoder
        self.question_strength = question_strength
        self.fixed_prompt_ids = fixed_prompt_ids
        self.embedding_update_rank = embedding_update_rank
        self.embedding_update_alpha = embedding_update_alpha
        self.train_tower = train_tower

    def _resolve_fusion_layers(self, tower_config: Any, reads: Sequence[int] | None) -> None:
        spec = get_tower_spec(tower_config)
        if self.fusion not in spec.fusions:
            raise ValueError(f"{self.fusion!r} fusion does not fit this tower. Use one of {', '.join(spec.fusions)}.")
        depth = spec.get_layer_count(tower_config)
        self.fusion_layers = resolve_fusion_layers(
            self.fusion_layers, depth, depth if reads is None else max(reads) + 1
        )


class QAViTConfig(PublicSources, FusionConfig):
    """A host's config, and how the question enters its tower. See `FusionConfig` for the fusion's settings.

    Args:
        host_config: The stock vision-language model's config.
        question_encoder_config: The config of a separate question encoder, such as BERT.
        separate_head: Whether a T5's output head is apart from its embeddings, as in Flan-T5.
        base_models: The `name` and `revision` of each pretrained part.
        matches_base: Whether the frozen weights are still those of `base_models`.
        trained_only: Marks a small checkpoint, which holds only the trained weights.
        lora: In a small checkpoint, the arguments of `add_lora`.
    """

    model_type = "qavit"
    sub_configs = {"host_config": AutoConfig, "question_encoder_config": AutoConfig}

    def __init__(
        self,
        host_config: Any = None,
        question_encoder_config: Any = None,
        separate_head: bool | None = None,
        base_models: dict[str, dict[str, str | None]] | None = None,
        matches_base: bool = False,
        trained_only: bool = False,
        lora: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__({"host_config": host_config, "question_encoder_config": question_encoder_config}, **kwargs)
        self.separate_head = separate_head
        self.base_models = base_models or {}
        self.matches_base = matches_base
        self.trained_only = trained_only
        self.lora = lora
        if self.host_config is None:
            return
        host_spec = get_host(self.host_config.model_type)
        self.is_encoder_decoder = host_spec.is_encoder_decoder(self.host_config)
        self._resolve_fusion_layers(self.host_config.vision_config, host_spec.reads(self.host_config))
        if self.question_encoder_config is not None:
            self.question_encoder = "model"
        elif self.question_encoder is None:
            self.question_encoder = "encoder" if self.is_encoder_decoder and self.fusion == "paper" else "embeddings"
        elif self.question_encoder == "model":
            raise ValueError("A separate question encoder needs `question_encoder_config`.")
        elif self.question_encoder == "encoder" and not self.is_encoder_decoder:
            raise ValueError("A decoder-only host has no encoder. Use 'embeddings', or name a separate model.")
        if separate_head is None:
            # T5 configs always claim a tied head, and keep the truth in this flag.
            self.separate_head = not getattr(self.host_config.text_config, "scale_decoder_outputs", True)

    @property
    def image_token_id(self) -> int:
        """The host's image placeholder, which TRL excludes from sampling."""
        return self.host_config.image_token_id

    @property
    def text_config(self) -> Any:
        return self.host_config.text_config

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> Any:
        return self if self.host_config is None else self.host_config.get_text_config(decoder, encoder)


class QAViTVisionConfig(FusionConfig):
    """A tower's config, and how the question enters it. See `FusionConfig` for the fusion's settings.

    Args:
        vision_config: The tower's config.
        question_encoder_config: The text model that encodes questions. With `question_encoder="embeddings"`, only
            a table of its vocabulary and width is built.
        feature_layers: The layers whose outputs are joined as features; by default the stock tower's output.
    """

    model_type = "qavit_vision"
    sub_configs = {"vision_config": AutoConfig, "question_encoder_config": AutoConfig}

    def __init__(
        self,
        vision_config: Any = None,
        question_encoder_config: Any = None,
        feature_layers: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__({"vision_config": vision_config, "question_encoder_config": question_encoder_config}, **kwargs)
        self.feature_layers = None if feature_layers is None else list(feature_layers)
        self.question_encoder = self.question_encoder or "model"
        if self.vision_config is not None:
            self._resolve_fusion_layers(self.vision_config, feature_layers)
