"""Publishing: what a repository holds, its card, and the upload. It works on folders, and imports no model."""

from qavit_hf.hub.upload import push_folder

__all__ = ["push_folder"]
