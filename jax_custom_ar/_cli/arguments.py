"""Argument types that several commands use."""

import argparse
import os
import pathlib

from jax_custom_ar._measure import timing


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def output_file(text: str) -> pathlib.Path:
    """A path that can be written, found out before any time is spent on measuring."""
    path = pathlib.Path(text).expanduser()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder; name a file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{path.parent} is not a folder that can be written to")
    return path


def add_world(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--world", type=positive, help="ranks (default: every device)")


def add_rounds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rounds",
        type=positive,
        default=timing.ROUNDS,
        help="samples for each median (default: %(default)s)",
    )
