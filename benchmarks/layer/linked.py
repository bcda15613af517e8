"""Runs the benchmark on the module at `sys.argv[1]`, which must be loaded before the package is."""

import importlib.machinery
import importlib.util
import runpy
import sys

_NAME = "jax_custom_ar._ffi"

if __name__ == "__main__":
    loader = importlib.machinery.ExtensionFileLoader(_NAME, sys.argv.pop(1))
    spec = importlib.util.spec_from_loader(_NAME, loader)
    assert spec is not None
    sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    loader.exec_module(sys.modules[_NAME])
    runpy.run_module("benchmarks.layer", run_name="__main__")
