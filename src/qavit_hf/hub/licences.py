"""The licence that a pretrained part's own card states."""

import contextlib
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, try_to_load_from_cache
from huggingface_hub.repocard import metadata_load

_TIMEOUT_SECONDS = 10.0

Licence = dict[str, str]


def read_local_licence(name: str, revision: str | None) -> Licence | None:
    """Return the licence fields of a local directory's card or a cached one, or `None` if there is no readable card."""
    with contextlib.suppress(Exception):
        card = try_to_load_from_cache(name, "README.md", revision=revision) if revision else Path(name, "README.md")
        if isinstance(card, str | Path):
            return _select_fields(metadata_load(card) or {})
    return None


def fetch_licence(repo_id: str, revision: str | None, token: str | bool | None) -> Licence | None:
    """Return the licence fields of a card on the Hub, or `None` if the request fails."""
    with contextlib.suppress(Exception):
        card_data = HfApi(token=token).model_info(repo_id, revision=revision, timeout=_TIMEOUT_SECONDS).card_data
        return _select_fields(card_data.to_dict() if card_data else {})
    return None


def _select_fields(metadata: dict[str, Any]) -> Licence:
    fields = {}
    if isinstance(metadata.get("license_name"), str):
        fields["license_name"] = metadata["license_name"]
    # A relative link names a file of the part's repository, not of ours.
    if str(metadata.get("license_link")).startswith("https://"):
        fields["license_link"] = metadata["license_link"]
    licence = metadata.get("license") or ("other" if fields else None)
    if isinstance(licence, list):
        licence = licence[0] if len(licence) == 1 else "other"
    return {"license": licence} | fields if isinstance(licence, str) else {}
