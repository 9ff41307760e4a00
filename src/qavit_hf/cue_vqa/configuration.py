"""The config of the cue model."""

from collections.abc import Sequence
from typing import Any

from transformers import AutoConfig

from qavit_hf.hub.private_data import PublicSources
from qavit_hf.hub.shim import CUE_MODEL, InstalledCode, auto_map
from qavit_hf.model.configuration import check_format
from qavit_hf.nested_config import NestedConfig

FORMAT_VERSION = 1
NO_CUE = "none"


class CueVQAConfig(PublicSources, InstalledCode, NestedConfig):
    """One Oscar-style model, or an ensemble of them. The answer pool is `id2label`.

    Args:
        text_config: The config of the BERT that each member is.
        members: For each member, the cue that it reads, or `"none"`.
        region_width: The width of the detector's region features.
        base_models: The `name` and `revision` of the pretrained BERT.
    """

    model_type = CUE_MODEL
    sub_configs = {"text_config": AutoConfig}

    def __init__(
        self,
        text_config: Any = None,
        members: Sequence[str] = (NO_CUE,),
        region_width: int = 256,
        base_models: dict[str, dict[str, str | None]] | None = None,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        check_format(format_version, FORMAT_VERSION)
        if isinstance(members, str) or not members:
            raise ValueError(f"members must list a cue, or {NO_CUE!r}, for each member, not {members!r}.")
        super().__init__({"text_config": text_config}, **kwargs)
        self.auto_map = auto_map(self.model_type)
        self.format_version = format_version
        self.members = list(members)
        self.region_width = region_width
        self.base_models = base_models or {}

    @property
    def cues(self) -> list[str]:
        """The cues that the members read between them."""
        return [name for name in dict.fromkeys(self.members) if name != NO_CUE]

    @property
    def answers(self) -> list[str]:
        """The answer pool, in the order of the logits."""
        return [self.id2label[index] for index in range(self.num_labels)]
