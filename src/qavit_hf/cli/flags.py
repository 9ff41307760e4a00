"""Rejecting a misspelled flag before any data is read or torch is imported."""

import argparse
import ast
import difflib
import importlib.util
import itertools
import re
from collections.abc import Sequence
from pathlib import Path


def check_flags(parser: argparse.ArgumentParser, arguments: Sequence[str], forwarded_flags: Sequence[str]) -> None:
    """Exit with status 2 if `arguments` has a long flag that is neither the parser's nor forwarded."""
    known_flags = [*parser._option_string_actions, *forwarded_flags]
    for argument in itertools.takewhile(lambda argument: argument != "--", arguments):
        flag = argument.partition("=")[0]
        if re.fullmatch(r"--[\w.-]+", flag) and flag not in known_flags:
            matches = difflib.get_close_matches(flag, known_flags, n=1, cutoff=0.7)
            remedy = f"Did you mean {matches[0]}?" if matches else f"See `{parser.prog} --help`."
            parser.exit(2, f"{parser.prog}: error: unrecognized option {flag}. {remedy}\n")


def read_dataclass_flags(package: str, relative_path: str, class_name: str) -> list[str]:
    """Return the flags that `HfArgumentParser` can derive from a dataclass's own fields, without importing it."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}")
    module = ast.parse(Path(spec.origin).parent.joinpath(relative_path).read_bytes())
    definition = next(node for node in module.body if isinstance(node, ast.ClassDef) and node.name == class_name)
    fields = [ast.unparse(node.target) for node in definition.body if isinstance(node, ast.AnnAssign)]
    names = [*fields, *(f"no_{field}" for field in fields)]
    return [f"--{spelling}" for name in names for spelling in (name.replace("_", "-"), name)]
