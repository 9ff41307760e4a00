"""LLaVA-1.5."""

from qavit_hf.hosts.base import Host


class LlavaHost(Host):
    model_class = "LlavaForConditionalGeneration"
    template = "USER: <image>\n{text} ASSISTANT:"
