"""The vision transformers that can be fused: the paths to their modules, and how they batch images."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, vision_utils

ImageInputs = Mapping[str, Tensor]
"""`pixel_values`, and the processor's other tensors that have one row for each image."""


@dataclass(frozen=True)
class TowerSpec:
    """A vision transformer, as paths to its modules. The defaults fit SigLIP.

    Attributes:
        model_class: The tower's class, or its name in transformers.
        model_kwargs: Further arguments of its constructor.
        embed: From the tower, the modules that run before the first layer.
        layers: From the tower, the list of layers.
        final_norm: From the tower, the norm on `last_hidden_state`, or `None` if there is none.
        pooler: From the tower, a module that only computes `pooler_output`. If the tower has it, it is skipped.
        class_tokens: How many tokens precede the patches.
        qkv: From a layer, the query, key and value projections, or one joint projection.
        output: From a layer, the output projection. Its first component is the attention module.
        fusions: The fusion kinds that apply.
    """

    model_class: str | type[nn.Module]
    model_kwargs: Mapping[str, Any] = field(default_factory=dict)
    embed: tuple[str, ...] = ("embeddings",)
    layers: str = "encoder.layers"
    final_norm: str | None = "post_layernorm"
    pooler: str = "head"
    class_tokens: int = 0
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.out_proj"
    fusions: tuple[str, ...] = ("residual", "paper", "none")

    def get_model_class(self) -> Any:
        return find_module(transformers, self.model_class) if isinstance(self.model_class, str) else self.model_class

    def build(self, config: PreTrainedConfig) -> PreTrainedModel:
        return self.get_model_class()._from_config(config, **self.model_kwargs)

    def get_layer_count(self, config: PreTrainedConfig) -> int:
        return config.num_hidden_layers

    def get_head_count(self, config: PreTrainedConfig) -> int:
        return config.num_attention_heads

    def get_layers(self, tower: PreTrainedModel) -> nn.ModuleList:
        return find_module(tower, self.layers)

    def get_lower_modules(self, tower: PreTrainedModel, layer_count: int) -> list[nn.Module]:
        """Return the embedding modules and the first `layer_count` layers."""
        return [*(find_module(tower, path) for path in self.embed), *list(self.get_layers(tower))[:layer_count]]

    def get_used_modules(self, tower: PreTrainedModel, feature_layers: Sequence[int] | None) -> list[nn.Module]:
        """Return the modules that compute the outputs of `feature_layers`, or `last_hidden_state` for `None`."""
        if feature_layers is not None:
            return self.get_lower_modules(tower, max(feature_layers) + 1)
        norm = [] if self.final_norm is None else [find_module(tower, self.final_norm)]
        return [*self.get_lower_modules(tower, self.get_layer_count(tower.config)), *norm]

    def count_rows(self, inputs: ImageInputs) -> Tensor:
        """Return, for each image, how many consecutive rows of the tower's hidden states belong to it."""
        pixel_values = inputs["pixel_values"]
        return pixel_values.new_ones(len(pixel_values), dtype=torch.long)

    def split_images(self, inputs: ImageInputs) -> list[tuple[Tensor, ...]]:
        """Return, for each image, the tensors that determine its hidden states."""
        return [(pixels,) for pixels in inputs["pixel_values"]]

    def select_images(self, inputs: ImageInputs, indices: list[int]) -> dict[str, Tensor]:
        return {name: tensor[indices] for name, tensor in inputs.items()}

    def run_tower(self, tower: PreTrainedModel, inputs: ImageInputs, feature_layers: Sequence[int] | None) -> Any:
        """Run a tower that has no host. Returns each image's `(token_count, hidden_size)` features."""
        if feature_layers is None:
            return tower(inputs["pixel_values"]).last_hidden_state
        hidden_states = tower(inputs["pixel_values"], output_hidden_states=True).hidden_states
        return torch.cat([hidden_states[index + 1] for index in feature_layers], dim=-1)

    def get_patch_layout(self, tower: PreTrainedModel, inputs: ImageInputs) -> tuple[Tensor, Tensor]:
        """Return one image's `(tiles, channels, height, width)` pixels, and `(rows, columns)` token indices."""
        pixel_values, size = inputs["pixel_values"].flatten(0, -4), tower.config.patch_size
        height, width = (size, size) if isinstance(size, int) else size
        rows, columns = pixel_values.shape[2] // height, pixel_values.shape[3] // width
        token_indices = self.class_tokens + torch.arange(rows * columns).view(rows, columns)
        return pixel_values[..., : rows * height, : columns * width], token_indices


class TiledTower(TowerSpec):
    """Idefics3's tower. `pixel_values` is `(images, tiles, channels, height, width)`, padded with all-zero tiles."""

    def count_rows(self, inputs: ImageInputs) -> Tensor:
        return _find_real_tiles(inputs).sum(1)

    def split_images(self, inputs: ImageInputs) -> list[tuple[Tensor, ...]]:
        tensors = [inputs[name] for name in ("pixel_values", "pixel_attention_mask") if name in inputs]
        masks = enumerate(_find_real_tiles(inputs).tolist())
        return [tuple(tensor[image, tile] for tensor in tensors for tile in _find_true(mask)) for image, mask in masks]

    def run_tower(self, tower: PreTrainedModel, inputs: ImageInputs, feature_layers: Sequence[int] | None) -> Any:
        is_tiled = inputs["pixel_values"].shape[1] > 1
        tiles = _find_real_tiles(inputs) if is_tiled else (slice(None), 0)
        mask, size = inputs.get("pixel_attention_mask"), tower.config.patch_size
        mask = None if mask is None else mask[..., ::size, ::size][tiles].bool().contiguous()
        features = tower(inputs["pixel_values"][tiles], mask).last_hidden_state
        if not is_tiled:
            return features
        return [image.flatten(0, 1) for image in features.split(self.count_rows(inputs).tolist())]


class PackedTower(TowerSpec):
    """Qwen2.5-VL's tower. The patches of all images form one sequence, in which each image is sorted by window."""

    def get_layer_count(self, config: PreTrainedConfig) -> int:
        return config.depth

    def get_head_count(self, config: PreTrainedConfig) -> int:
        return config.num_heads

    def count_rows(self, inputs: ImageInputs) -> Tensor:
        return inputs["image_grid_thw"].prod(1)

    def split_images(self, inputs: ImageInputs) -> list[tuple[Tensor, ...]]:
        patches = inputs["pixel_values"].split(self.count_rows(inputs).tolist())
        return list(zip(patches, inputs["image_grid_thw"], strict=True))

    def select_images(self, inputs: ImageInputs, indices: list[int]) -> dict[str, Tensor]:
        images = self.split_images(inputs)
        pixel_values = torch.cat([images[index][0] for index in indices])
        return {"pixel_values": pixel_values, "image_grid_thw": inputs["image_grid_thw"][indices]}

    def run_tower(self, tower: PreTrainedModel, inputs: ImageInputs, feature_layers: Sequence[int] | None) -> Any:
        features = tower(inputs["pixel_values"], inputs["image_grid_thw"]).last_hidden_state
        return features[self._find_token_indices(tower, inputs)].split(self.count_rows(inputs).tolist())

    def get_patch_layout(self, tower: PreTrainedModel, inputs: ImageInputs) -> tuple[Tensor, Tensor]:
        merge, size = tower.spatial_merge_size, tower.patch_size
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        # The processor orders patches by the block that they merge into.
        order = torch.arange(rows * columns).view(-1, columns // merge, merge, merge).transpose(1, 2).reshape(rows, -1)
        patches = inputs["pixel_values"].unflatten(-1, (-1, size, size))[order]
        pixel_values = patches.permute(2, 0, 3, 1, 4).reshape(1, -1, rows * size, columns * size)
        return pixel_values, self._find_token_indices(tower, inputs)[order]

    def _find_token_indices(self, tower: PreTrainedModel, inputs: ImageInputs) -> Tensor:
        """Return each input patch's index in the tower's sequence."""
        window_order, _ = vision_utils.get_vision_window_index(
            inputs["image_grid_thw"], tower.spatial_merge_size, tower.window_size, tower.patch_size
        )
        offsets = torch.arange(tower.spatial_merge_unit, device=window_order.device)
        return (window_order.argsort()[:, None] * tower.spatial_merge_unit + offsets).flatten()


def _find_real_tiles(inputs: ImageInputs) -> Tensor:
    return inputs["pixel_values"].flatten(2).any(2)


def _find_true(mask: list[bool]) -> list[int]:
    return [index for index, value in enumerate(mask) if value]


def find_module(root: Any, path: str) -> Any:
    """Return the attribute at a dotted `path`. Unlike `get_submodule`, this sees through peft's and FSDP's wrappers."""
    return functools.reduce(getattr, path.split("."), root)


_BLIP = TowerSpec("", class_tokens=1, qkv=("self_attn.qkv",), output="self_attn.projection")
_VIT = TowerSpec(
    "",
    final_norm="layernorm",
    pooler="pooler",
    class_tokens=1,
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    output="attention.o_proj",
)

TOWERS: dict[str, TowerSpec] = {
    "siglip_vision_model": TowerSpec("SiglipVisionModel"),
    "clip_vision_model": TowerSpec(
        "CLIPVisionModel",
        embed=("embeddings", "pre_layrnorm"),
        final_norm=None,
        pooler="post_layernorm",
        class_tokens=1,
    ),
    "vit": replace(_VIT, model_class="ViTModel", model_kwargs={"add_pooling_layer": False}, layers="layers"),
    "dinov2": replace(_VIT, model_class="Dinov2Model", layers="encoder.layer"),
    "idefics3_vision": TiledTower("Idefics3VisionTransformer"),
    "smolvlm_vision": TiledTower("SmolVLMVisionTransformer"),
    "blip_vision_model": replace(_BLIP, model_class="BlipVisionModel"),
    "blip_2_vision_model": replace(_BLIP, model_class="Blip2VisionModel"),
    "instructblip_vision_model": replace(_BLIP, model_class="InstructBlipVisionModel"),
    "qwen2_5_vl_vision": PackedTower(
        "models.qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel",
        embed=("patch_embed",),
        layers="blocks",
        final_norm=None,
        qkv=("attn.qkv",),
        output="attn.proj",
        # The paper's single softmax would need a position for each question token, and a copy in every window.
        fusions=("residual", "none"),
    ),
}


def register_tower(model_type: str, spec: TowerSpec) -> None:
    """Make the vision transformers whose config has this `model_type` fusable.

    Args:
        model_type: The `model_type` of the tower's config class.
        spec: The paths to its modules.
    """
    TOWERS[model_type] = spec


def get_tower_spec(config: PreTrainedConfig) -> TowerSpec:
    """Return the registered spec for a tower's config."""
    # Old checkpoints store their parent's type on the instance, so read it from the class.
    model_type = type(config).model_type
    if model_type not in TOWERS:
        raise ValueError(
            f"Cannot fuse into {model_type!r}. Supported towers: {', '.join(sorted(TOWERS))}. "
            "To add one, see docs/hosts.md."
        )
    return TOWERS[model_type]


def resolve_fusion_layers(fusion_layers: str | Sequence[int], layer_count: int, used_layer_count: int) -> list[int]:
    """Return the fused layers' indices (the paper's Table 3), in a tower whose first `used_layer_count` layers run."""
    if isinstance(fusion_layers, str):
        presets = {
            "late": range(min(layer_count // 2, used_layer_count - 1), used_layer_count),
            "early": range(min(max(layer_count // 2, 1), used_layer_count)),
            "sparse": range(0, used_layer_count, 2),
            "all": range(used_layer_count),
        }
        if fusion_layers not in presets:
            raise ValueError(
                f"Unknown placement {fusion_layers!r}. Use one of {', '.join(presets)}, or a list of layers."
            )
        return list(presets[fusion_layers])
    indices = sorted({index + layer_count if index < 0 else index for index in fusion_layers})
    if not indices or indices[0] < 0 or indices[-1] >= used_layer_count:
        raise ValueError(
            f"Cannot fuse layers {list(fusion_layers)}: name at least one of the layers that the host reads, "
            f"0 to {used_layer_count - 1} of the tower's {layer_count}."
        )
    return indices
