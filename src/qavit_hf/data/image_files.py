"""Find the file that a row means, on a machine that may not be the one where the row was written."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from qavit_hf.images import image_key, is_url

_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".avif"}
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:/|//")


class ImageFinder:
    """Resolves image names against folders. Each distinct name costs one look-up, and shares one string."""

    def __init__(self, folders: Sequence[Path], subfolders: Sequence[str], relocate: bool = False) -> None:
        """With `relocate`, absolute paths that do not exist are looked for in the folders too."""
        roots = [os.path.abspath(folder / sub) for folder in folders for sub in ("", *subfolders)]
        self._roots = [root for root in dict.fromkeys(roots) if os.path.isdir(root)] or roots[:1]
        self._relocate = relocate
        self._found: dict[str | tuple[str, ...], tuple[str, str | None]] = {}
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._moved_from: dict[str, str] = {}

    def find(self, names: str | tuple[str, ...]) -> tuple[str, str | None]:
        """Return an absolute path or a URL, and what is wrong with it, if anything. `names` are alternatives."""
        if (found := self._found.get(names)) is None:
            found = self._found[names] = self._search((names,) if isinstance(names, str) else names)
        return found

    def _search(self, names: tuple[str, ...]) -> tuple[str, str | None]:
        if is_url(names[0]):
            return names[0], None
        names = tuple(str(image_key(name)) if name.startswith(("file://", "~/")) else name for name in names)
        for name in names:
            for root in self._roots:
                if os.path.isfile(path := os.path.join(root, name)):
                    return self._checked(path, name)
        for name in names:
            for root, parts, moved in self._other_places(name):
                matches = self._match_loosely(root, parts)
                if len(matches) > 1:
                    return matches[0], f"the image {name!r} could be any of {', '.join(matches)}"
                if matches:
                    # Cutting the folders off two paths must not make one picture of two.
                    spelled = _fold(name.replace("\\", "/"))
                    if moved and self._moved_from.setdefault(matches[0], spelled) != spelled:
                        return matches[0], f"the image {name!r} and one from another folder both lead to {matches[0]}"
                    return self._checked(matches[0], name)
        expected = os.path.normpath(os.path.join(self._roots[0], names[0].replace("\\", "/")))
        return expected, f"the image {names[0]!r:.200} is not found in {self._roots[0]}"

    def _checked(self, path: str, name: str) -> tuple[str, str | None]:
        return os.path.normpath(path), None if os.path.getsize(path) else f"the image {name!r} is an empty file"

    def _other_places(self, name: str) -> Iterator[tuple[str, list[str], bool]]:
        """Yield a folder, a path within it, and whether unknown folders were cut from the path's start."""
        name = name.strip('"').replace("\\", "/")
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if _WINDOWS_ROOT.match(name) or (self._relocate and name.startswith("/")):
            for start in range(1, len(parts)):
                yield from ((root, parts[start:], True) for root in self._roots)
        elif parts and not name.startswith("/"):
            yield from ((root, parts, False) for root in self._roots)
            # `data/images/a.jpg`, in a file that is itself in `data`.
            for start in range(1, len(parts)):
                for root in self._roots:
                    if list(Path(root).parts[-start:]) == parts[:start]:
                        yield root, parts[start:], False

    def _match_loosely(self, root: str, parts: list[str]) -> list[str]:
        """Match as Windows and macOS do, whatever the case and accents' encoding. The extension may be left off."""
        paths = [root]
        for part in parts:
            paths = [
                os.path.join(path, entry)
                for path in paths
                for entry in ([part] if os.path.exists(os.path.join(path, part)) else self._entries(path, part))
            ]
        return [path for path in paths if os.path.isfile(path)]

    def _entries(self, folder: str, name: str) -> list[str]:
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict(list)
            for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
                listing[_fold(entry)].append(entry)
                stem, suffix = os.path.splitext(entry)
                if suffix.lower() in _IMAGE_SUFFIXES:
                    listing[_fold(stem)].append(entry)
        return self._listings[folder].get(_fold(name), [])


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
