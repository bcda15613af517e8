"""Whether the matmuls on either side of a call run inside it, or it prefetches the next one's."""

from collections.abc import Sequence

# Those of ffi/shared/matmul_params.h.
MOST_ROWS, MOST_WEIGHTS = 16, 4
_DEPTH_UNIT, _COLUMN_UNIT, _MOST_SIZE = 64, 8, 1 << 20

# The rest bound what has been measured to gain, on Hopper.
FEWEST_BYTES = 1 << 20
_MOST_COLUMNS = 16384  # beyond which a matmul's blocks would take turns on the multiprocessors
# Our matmuls read long streams a little slower than XLA's, which in the end outweighs the wait
# that they hide. That comes sooner with a second tile of rows, or with transposed weights.
# With the faster memory of an H200 it does from the second row, and so is taken to on other cards.
BEST_CARD = "NVIDIA H100 80GB HBM3"
_MOST_BYTES, _MOST_BYTES_IF_SLOWER, _TILE_ROWS = 128 << 20, 32 << 20, 8
MOST_PREFETCHING_ROWS, _FEWEST_PREFETCHING_COLUMNS = 64, 1024
_PREFETCHING_EXCHANGES = ("none", "one_shot", "multicast_one_shot")


def gains_by_prefetch(exchange: str, rows: int, columns: int, weight_bytes: int) -> bool:
    """Whether a decode step's norm precedes a large weight, in a kernel that can prefetch."""
    if not all(isinstance(size, int) for size in (rows, columns, weight_bytes)):
        return False
    decodes = rows <= MOST_PREFETCHING_ROWS and columns >= _FEWEST_PREFETCHING_COLUMNS
    return decodes and weight_bytes >= FEWEST_BYTES and exchange in _PREFETCHING_EXCHANGES


def why_no_kernel(rows: int, itemsize: int, depth: int, hidden: int, columns: Sequence[int]) -> str:
    """Why no kernel takes `[rows, depth] @ [depth, hidden]` and then `[hidden, columns]`."""
    sizes = (rows, depth, hidden, *columns)
    if not all(isinstance(size, int) and 0 < size <= _MOST_SIZE for size in sizes):
        return f"a size is symbolic, 0 or over {_MOST_SIZE}"
    if itemsize != 2:
        return "ours are in bfloat16 or float16"
    if rows > MOST_ROWS:
        return f"there are {rows} rows, and ours take up to {MOST_ROWS}"
    if len(columns) > MOST_WEIGHTS:
        return f"{len(columns)} weights follow, and a call takes up to {MOST_WEIGHTS}"
    if depth % _DEPTH_UNIT or hidden % _DEPTH_UNIT or any(n % _COLUMN_UNIT for n in columns):
        return (
            f"ours sum a multiple of {_DEPTH_UNIT} terms, for a multiple of {_COLUMN_UNIT} columns"
        )
    return ""


def why_no_gain(
    rows: int, transposed: bool, depth: int, hidden: int, columns: Sequence[int], card: str
) -> str:
    """Why XLA's matmuls are the better choice on that card, where our kernels could run."""
    if not columns:
        return "no matmul follows, to load its weights during the exchange"
    if 2 * hidden * min(depth, sum(columns)) < FEWEST_BYTES:
        return "a weight is under 1 MiB"
    if max(hidden, sum(columns)) > _MOST_COLUMNS:
        return f"a matmul has over {_MOST_COLUMNS} columns"
    slower = transposed or rows > (_TILE_ROWS if card == BEST_CARD else 1)
    most = _MOST_BYTES_IF_SLOWER if slower else _MOST_BYTES
    if 2 * hidden * (depth + sum(columns)) > most:
        return f"the weights are over {most >> 20} MiB, the most that gains in such a call here"
    return ""
