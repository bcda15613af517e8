"""The projected time of a matmul on Hopper, where cuBLAS gives each multiprocessor whole tiles."""

import functools
from math import ceil
from typing import NamedTuple

_MULTIPROCESSORS = 132
_TILES = ((320, 128), (256, 128), (192, 192), (192, 128), (160, 128), (128, 128), (96, 128))
_LAUNCH_US = 4
_PRODUCT_US = 0.272e-6  # of one multiplication and addition on one multiprocessor
_LOADED_VALUE = 64  # Loading a value takes as long as so many, which limits small tiles.
_STORED_DEPTH = 200  # Storing a tile takes as long as so much more depth.


class Matmul(NamedTuple):
    rows: int
    columns: int
    depth: int

    def us(self, spare: int = 0) -> float:
        """Without `spare` of the multiprocessors."""
        work = _busiest(self.rows, self.columns, _MULTIPROCESSORS - spare)
        return _LAUNCH_US + work * (self.depth + _STORED_DEPTH) * _PRODUCT_US


@functools.lru_cache(maxsize=4096)
def _busiest(rows: int, columns: int, multiprocessors: int) -> int:
    """The results that fall to one multiprocessor, with the tile that makes them fewest."""

    def with_tile(height: int, width: int) -> int:
        waves = ceil(ceil(rows / height) * ceil(columns / width) / multiprocessors)
        return waves * max(height * width, _LOADED_VALUE * (height + width))

    return min(min(with_tile(a, b), with_tile(b, a)) for a, b in _TILES)
