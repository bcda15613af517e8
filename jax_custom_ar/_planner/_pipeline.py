"""Which calls the pipelined exchange takes, and on how much of a GPU. See ffi/shared/pipeline.h."""

from jax_custom_ar._planner._exchanges import Message

# Its budget. With more, the two-shot that polls every word also fills a link, and starts sooner.
MULTIPROCESSORS = 48
# It takes a few signals to fill and to drain.
SHORTEST_BYTES = 4 << 20
# A block holds a row in registers. A shorter row would leave its multiprocessor mostly idle.
_LONGEST_ROW_BYTES, _SHORTEST_ROW_BYTES = 16 << 10, 4 << 10
# Fewer cannot fill a link.
_FEWEST_MULTIPROCESSORS = 16
_STEP_ROWS, _DEPTH = 8, 6


def takes(message: Message) -> bool:
    return message.columns * message.itemsize == message.row_bytes <= _LONGEST_ROW_BYTES


def _multiprocessors_with_room(message: Message, world: int, workspace_bytes: int) -> int:
    """About so many have room for their rings, which take both staging buffers."""
    room = (workspace_bytes - (256 << 10)) // 128 * 26
    gathered = -(-message.gathered_row_bytes // message.row_bytes) if message.shard_residual else 1
    reads = (message.halves != "gather") + gathered * (message.halves != "scatter")
    rounds = 4 * max(1, _STEP_ROWS // world) + -(-_DEPTH // world)
    return room // (rounds * (world - 1) * reads * _LONGEST_ROW_BYTES)


def gains(message: Message, world: int, workspace_bytes: int, multiprocessors: int | None) -> bool:
    """Whether it is the faster two-shot, for a group that may take so many multiprocessors."""
    if multiprocessors is None or multiprocessors > MULTIPROCESSORS:
        return False
    if message.nbytes < SHORTEST_BYTES or message.row_bytes < _SHORTEST_ROW_BYTES:
        return False
    with_room = _multiprocessors_with_room(message, world, workspace_bytes)
    return with_room >= min(multiprocessors, _FEWEST_MULTIPROCESSORS)
