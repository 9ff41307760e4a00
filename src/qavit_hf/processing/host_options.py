"""Apply options of the host's processor, such as `size`."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import ProcessorMixin


def select_image_options(host_processor: ProcessorMixin, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `options` that configure the host's image processor."""
    names = host_processor.image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors", "device"}
    return {name: value for name, value in options.items() if name in names}


def replace_image_options(host_processor: ProcessorMixin, options: Mapping[str, Any]) -> ProcessorMixin:
    """Return a shallow copy of `host_processor` whose image processor has `options`."""
    image_processor, host_processor = host_processor.image_processor, copy.copy(host_processor)
    host_processor.image_processor = type(image_processor).from_dict(image_processor.to_dict() | dict(options))
    return host_processor


def derive_tiling_settings(options: Mapping[str, Any], max_tiles: int | None, is_splitting: bool) -> dict[str, Any]:
    """Return the settings under which a tiled host's `do_image_splitting` and `size` in `options` take effect.

    Args:
        max_tiles: The current setting.
        is_splitting: The image processor's `do_image_splitting`, with `options` applied.
    """
    if not is_splitting:
        return {"max_tiles": 1}
    if "size" in options or ("do_image_splitting" in options and max_tiles == 1):
        return {"max_tiles": None, "upscale": True}
    return {}


def set_host_attributes(host_processor: ProcessorMixin, options: Mapping[str, Any]) -> list[str]:
    """Set each option on `host_processor` and its tokenizer, where it exists. Return the names that neither has."""
    unknown = []
    for name, value in options.items():
        owners = [owner for owner in (host_processor, host_processor.tokenizer) if hasattr(owner, name)]
        for owner in owners:
            setattr(owner, name, value)
        if not owners:
            unknown.append(name)
    return unknown
