"""SmolVLM and Idefics3, which cut an image into tiles and add a view of the whole."""

import math
from typing import Any

from torch import Tensor

from qavit_hf.hosts.base import Host


class Idefics3Host(Host):
    model_class = "Idefics3ForConditionalGeneration"
    tower = "model.vision_model"
    projector = "model.connector"
    language = ("model.text_model",)
    extra_inputs = ("pixel_attention_mask",)
    prompt = "{question}\nGive a very brief answer."
    answer_prefix = " "
    tiled = True

    def process_image(self, processor: Any, image: Any, max_tiles: int | None, upscale: bool) -> dict[str, Tensor]:
        tile = processor.image_processor.max_image_size["longest_edge"]
        side = _tiles_along(processor.image_processor, image.size, max_tiles, upscale)
        tiling: dict[str, Any] = {"do_image_splitting": side > 1}
        if side > 1:
            tiling["size"] = {"longest_edge": side * tile}
        text = [self.image_token(processor)]
        outputs = dict(processor(images=[[image]], text=text, add_special_tokens=False, return_tensors="pt", **tiling))
        # As int64, the mask is two thirds the size of the pixels.
        return outputs | {"pixel_attention_mask": outputs["pixel_attention_mask"].bool()}


class SmolVLMHost(Idefics3Host):
    model_class = "SmolVLMForConditionalGeneration"

    def load_processor(self, name: str, processor_class: str | None = None, **kwargs: Any) -> Any:
        # SmolVLM's own processor needs torchvision and num2words, for video. For images the two are the same.
        return super().load_processor(name, "Idefics3Processor", **kwargs)


def _tiles_along(image_processor: Any, size: tuple[int, int], max_tiles: int | None, upscale: bool) -> int:
    """How many tiles span the image's longer side. Any grid above one tile comes with the view of the whole."""
    tile = image_processor.max_image_size["longest_edge"]
    most = math.ceil(image_processor.size["longest_edge"] / tile)
    if not upscale:
        most = min(most, round(max(size) / tile))
    for side in range(most, 1, -1):
        settings = {"do_image_splitting": True, "size": {"longest_edge": side * tile}}
        count = image_processor.get_number_of_image_patches(size[1], size[0], settings)[0]
        if max_tiles is None or count <= max_tiles:
            return side
    return 1
