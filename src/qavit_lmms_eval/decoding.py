"""A task's `generation_kwargs`, as the options of a `Request`."""

import warnings
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from qavit_hf.processing.padding import as_list

_KNOWN = {*vars(GenerationConfig()), "question_strength"}
_SAMPLING = ("temperature", "top_p", "top_k")


def read_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a `Request`. Settings meant for other models get a warning."""
    options = {name: value for name, value in settings.items() if value is not None}
    until = [str(string) for string in as_list(options.pop("until", [])) if string != ""]
    if unknown := sorted(options.keys() - _KNOWN):
        warnings.warn(f"These generation settings do not apply to this model: {', '.join(unknown)}.", stacklevel=2)
    # In lmms-eval a temperature of 0 means greedy decoding, and any other asks for sampling unless told otherwise.
    options["do_sample"] = bool(options.get("do_sample", "temperature" in options) and options.get("temperature", 1))
    unused = {*unknown, *(() if options["do_sample"] else _SAMPLING)}
    return {name: value for name, value in options.items() if name not in unused} | ({"until": until} if until else {})
