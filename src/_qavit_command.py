"""The `qavit` executable.

It sits outside the package so that `qavit_hf/__init__.py` can see it in `sys.modules` and put off loading torch,
which `qavit --help`, `qavit data` and `qavit score` never need.
"""

from qavit_hf.cli import main

__all__ = ["main"]
