"""Finds the user's own line in a stack of frames."""

import os
import sys
from collections.abc import Sequence

from jax.extend import source_info_util

# As `source_info_util.summarize` writes them, the innermost first.
Frames = tuple[str, ...]

# Packages of layers and wrappers. They are named, since a model may be an installed package too.
_LIBRARIES = (
    *("jax_custom_ar", "flax", "equinox", "haiku", "keras", "penzai", "optax", "chex"),
    *("einops", "jaxtyping", "aqt", "qwix", "tokamax", "transformer_engine"),
)
_MOST_FRAMES = 100  # as many as JAX gives to XLA


def frames_of(source_info: source_info_util.SourceInfo) -> Frames:
    return tuple(reversed(source_info_util.summarize(source_info, _MOST_FRAMES).splitlines()))


def own_line(frames: Sequence[str]) -> str:
    """The innermost frame that is no library's, or nothing."""
    paths = (getattr(sys.modules.get(name), "__path__", ()) for name in _LIBRARIES)
    folders = tuple(os.path.join(folder, "") for path in paths for folder in path)
    return next((frame for frame in frames if not frame.startswith(folders)), "")


def line(frames: Sequence[str]) -> str:
    """The user's line, or else a library's."""
    return own_line(frames) or next(iter(frames), "")


def same_place(traced: Frames, compiled: Frames) -> bool:
    """The frames of a traced step end at the edge of its jaxpr, and so may hold no user's line."""
    return traced[:1] == compiled[:1] and own_line(traced) in ("", own_line(compiled))
