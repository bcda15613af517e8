"""The kinds of link between two ranks."""

from typing import Literal, get_args

Link = Literal["none", "unknown", "pcie", "nvlink", "nvswitch", "shared_gpu"]
LINKS: tuple[Link, ...] = get_args(Link)  # the slowest first
