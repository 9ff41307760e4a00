"""Running the trunk once for each distinct image, within a batch and, with a cache, across batches."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
import xxhash
from torch import Tensor, nn

from qavit_hf.fusion.towers import ImageInputs, TowerSpec
from qavit_hf.kernels.linear import is_dense_float_tensor

# These change no value in the trunk. transformers adds the first two, for checkpointing and for hidden states.
_INERT_HOOKS = (
    *("make_inputs_require_grads", "output_capturing_hook"),
    *("_pass_tower_call", "_prepare_attention", "_capture_query", "_fuse_attention"),
)
_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class TrunkCache:
    """The trunk's outputs for the most recently used images. It holds nothing that depends on a question.

    The caller owns it, and passes it to `model.encode_trunk`. It is thread-safe, and a copy starts empty.

    Args:
        max_bytes: The most memory for outputs, on the model's device.
        max_images: The most images.
    """

    def __init__(self, max_bytes: int, max_images: int = 2**16) -> None:
        self.max_bytes, self.max_images, self.byte_count = max_bytes, max_images, 0
        self._fingerprint: Hashable = None
        self._outputs: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["TrunkCache"], tuple[int, int]]:
        return TrunkCache, (self.max_bytes, self.max_images)

    def get_outputs(self, fingerprint: Hashable, keys: Sequence[Hashable]) -> dict[Hashable, Tensor]:
        """Return the cached outputs for `keys`. A new `fingerprint` of the trunk clears the cache."""
        with self._lock:
            if fingerprint != self._fingerprint:
                self._fingerprint, self.byte_count = fingerprint, 0
                self._outputs.clear()
            outputs = {key: self._outputs[key] for key in keys if key in self._outputs}
            for key in outputs:
                self._outputs.move_to_end(key)
            return outputs

    def add_outputs(self, fingerprint: Hashable, outputs: Mapping[Hashable, Tensor]) -> None:
        with self._lock:
            for key, output in outputs.items():
                if fingerprint == self._fingerprint and key not in self._outputs:
                    # A view would keep its whole batch in memory.
                    self._outputs[key] = output.clone()
                    self.byte_count += output.nbytes
                while self.byte_count > self.max_bytes or len(self._outputs) > self.max_images:
                    self.byte_count -= self._outputs.popitem(last=False)[1].nbytes


def encode_distinct_images(
    spec: TowerSpec,
    inputs: ImageInputs,
    run_trunk: Callable[[ImageInputs], Tensor],
    cache: TrunkCache | None,
    fingerprint: Hashable,
) -> Tensor | None:
    """Return the trunk's output for all images, or `None` if there is no cache and no image repeats."""
    keys: list[Hashable] = [tuple(map(_hash_tensor, tensors)) for tensors in spec.split_images(inputs)]
    if cache is None and len(set(keys)) == len(keys):
        return None
    outputs = {} if cache is None else cache.get_outputs(fingerprint, keys)
    if missing := {key: index for index, key in enumerate(keys) if key not in outputs}:
        selected = spec.select_images(inputs, list(missing.values()))
        computed = dict(zip(missing, run_trunk(selected).split(spec.count_rows(selected).tolist()), strict=True))
        outputs |= computed
        if cache is not None:
            cache.add_outputs(fingerprint, computed)
    return torch.cat([outputs[key] for key in keys])


def compute_trunk_fingerprint(modules: Sequence[nn.Module]) -> Hashable | None:
    """Return a value that changes when the output of `modules` can, or `None` if their output must not be cached."""
    submodules = [submodule for module in modules for submodule in module.modules()]
    weights = [weight for module in submodules for weight in module.parameters(recurse=False)]
    hooks = [hook for m in submodules for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]
    if (
        # An adapter can be disabled or exchanged without a change to any weight.
        any(module.training or hasattr(module, "base_layer") for module in submodules)
        or any(getattr(hook, "__name__", None) not in _INERT_HOOKS for hook in hooks)
        or not all(is_dense_float_tensor(weight) for weight in weights)
        or (torch.is_grad_enabled() and any(weight.requires_grad for weight in weights))
        or len({weight.device for weight in weights}) > 1
    ):
        return None
    device = weights[0].device
    is_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    # torch does not version writes through `.data`, so every value is read: as each row's wrapping integer sum.
    words = (weight.detach().view(_INTEGER_DTYPES[weight.itemsize]) for weight in weights)
    sums = [rows.flatten(1).sum(1, dtype=rows.dtype) if rows.ndim > 1 else rows.flatten() for rows in words]
    versions = tuple((weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights)
    return device, is_autocast and torch.get_autocast_dtype(device.type), versions, _hash_tensor(torch.cat(sums))


def _hash_tensor(tensor: Tensor) -> Hashable:
    content = tensor.cpu().contiguous().view(torch.uint8).numpy()
    return tensor.shape, tensor.dtype, xxhash.xxh3_128_digest(content.data)
