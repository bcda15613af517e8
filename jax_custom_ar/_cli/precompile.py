"""Compile the kernels of exported programs into the cache. It needs no GPU."""

import argparse
from pathlib import Path

import jax

from jax_custom_ar._base import _native
from jax_custom_ar._cli import arguments
from jax_custom_ar._peers._setup import OLDEST_ARCHITECTURE
from jax_custom_ar._rules._preview import Card, kernel_sources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("programs", nargs="+", type=Path, help="files that hold `Exported.serialize()`")
    add("--architecture", type=arguments.positive, required=True, help="90 for an H100")
    add("--multiprocessors", type=arguments.positive, required=True, help="132 for an H100 SXM")


def _text(path: Path) -> str:
    stored = bytearray(path.read_bytes())
    try:
        return jax.export.deserialize(stored).mlir_module()
    except ImportError as error:
        raise RuntimeError(str(error)) from None
    except Exception as error:  # Other bytes fail in any way at all.
        raise ValueError(f"{path} is not a serialised export ({error})") from None


def run(options: argparse.Namespace) -> int:
    if _native.module is None:
        raise RuntimeError(_native.missing)
    if options.architecture < OLDEST_ARCHITECTURE:
        raise ValueError(f"--architecture is {options.architecture}; use 80 or more, such as 90")
    compiler, card = _native.compiler, Card(options.architecture, options.multiprocessors)
    if (cache := compiler.cache) is None:
        raise ValueError("there is no cache to fill; set JAX_CUSTOM_AR_CACHE to a folder")
    sources: dict[str, None] = {}
    for path in options.programs:
        if not (found := kernel_sources(_text(path), card)):
            raise ValueError(f"{path} has no kernel of ours; export it with platforms=['cuda']")
        sources |= dict.fromkeys(found)
    for source in sources:
        compiler.start(source, card.architecture)
    for source in sources:
        compiler.finish(source, card.architecture)
    if not all(cache.read(compiler.key(source, card.architecture)) for source in sources):
        raise OSError(f"{cache.folder} did not take the kernels; it is read-only or full")
    print(f"{len(sources)} kernels by {compiler} are in {cache}")
    return 0
