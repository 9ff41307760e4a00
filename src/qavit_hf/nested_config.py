"""A config that holds other models' configs without disturbing them."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig


class NestedConfig(PreTrainedConfig):
    """Takes each of its `sub_configs` as a config, a dict with a `model_type`, or `None`."""

    has_no_defaults_at_init = True

    def __init__(self, parts: dict[str, Any], **kwargs: Any) -> None:
        self.__dict__.update(dict.fromkeys(parts))
        super().__init__(**kwargs)
        # The base constructor clears the attention kernel of any part it finds. A live language model whose
        # config lost its kernel builds no causal mask, and silently sees the future.
        for name, part in parts.items():
            setattr(self, name, AutoConfig.for_model(**part) if isinstance(part, dict) else part)
        if kwargs.get("attn_implementation") is not None:
            self._attn_implementation = kwargs["attn_implementation"]

    def to_dict(self) -> dict[str, Any]:
        return _without_paths(super().to_dict())


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """A part remembers the local folder it came from, which has no place in a saved config."""
    return {
        name: _without_paths(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if name != "_name_or_path"
    }
