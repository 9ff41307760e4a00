"""The families of vision-language models that can be made question-aware."""

from typing import Any

from qavit_hf.hosts.base import Host
from qavit_hf.hosts.blip import BlipVqaHost
from qavit_hf.hosts.blip2 import Blip2Host, InstructBlipHost
from qavit_hf.hosts.idefics3 import Idefics3Host, SmolVLMHost
from qavit_hf.hosts.llava import LlavaHost
from qavit_hf.hosts.qwen import Qwen2_5_VLHost
from qavit_hf.hosts.vit_t5 import ViTT5Host

__all__ = ["HOSTS", "Host", "get_host", "register_host"]

HOSTS: dict[str, Host] = {
    "blip": BlipVqaHost(),
    "blip-2": Blip2Host(),
    "idefics3": Idefics3Host(),
    "instructblip": InstructBlipHost(),
    "llava": LlavaHost(),
    "qavit_vit_t5": ViTT5Host(),
    "qwen2_5_vl": Qwen2_5_VLHost(),
    "smolvlm": SmolVLMHost(),
}


def register_host(model_type: str, host: Host) -> None:
    """Make `retrofit` accept the models whose config has this `model_type`."""
    HOSTS[model_type] = host


def get_host(model_type: Any) -> Host:
    """Return the `Host` for a `model_type`."""
    if model_type not in HOSTS:
        supported = ", ".join(sorted(HOSTS.keys() - {"qavit_vit_t5"}))
        raise ValueError(
            f"Cannot make a {model_type!r} model question-aware. Supported hosts: {supported}, and ViT+T5 through "
            "`assemble`. To add one, see docs/hosts.md."
        )
    return HOSTS[model_type]
