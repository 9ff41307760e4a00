"""The one image reader: any source in, the RGB picture that a viewer would show out."""

from qavit_hf.images.loading import MAX_PIXELS, load_image, snapshot
from qavit_hf.images.prefetch import PREFETCH_COUNT, prefetch_images
from qavit_hf.images.sources import (
    MAX_DOWNLOAD_BYTES,
    TIMEOUT,
    ImageError,
    StoredImage,
    image_key,
    image_name,
    is_url,
    read_source,
)

__all__ = [
    "MAX_DOWNLOAD_BYTES",
    "MAX_PIXELS",
    "PREFETCH_COUNT",
    "TIMEOUT",
    "ImageError",
    "StoredImage",
    "image_key",
    "image_name",
    "is_url",
    "load_image",
    "prefetch_images",
    "read_source",
    "snapshot",
]
