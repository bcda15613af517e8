"""Stands in for packages that a repository imports, and that no forward pass calls."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock


class _Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: Sequence[str]) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        unused = any(f"{name}.".startswith(f"{package}.") for package in self._packages)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if unused else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return mock.MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module: Any) -> None:
        """A mock has no code to run."""


def do_without(*packages: str) -> None:
    sys.meta_path.insert(0, _Mocks(packages))
