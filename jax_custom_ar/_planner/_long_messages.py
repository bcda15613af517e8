"""When our kernels fill a link, and which calls take the pipelined exchange for that.

ffi/shared/pipeline.h has its schedule.
"""

from jax_custom_ar._planner._exchanges import Message

# Up to here latency counts most. A pipeline takes a few signals to fill and to drain.
LONG_BYTES = 2 << 20
# A pipeline's budget. With more, the two-shot that polls also fills a link, and starts sooner.
MULTIPROCESSORS = 48
# A block holds a row in registers. A shorter row would leave its multiprocessor mostly idle.
_LONGEST_ROW_BYTES, _SHORTEST_ROW_BYTES = 16 << 10, 4 << 10
# A pipeline is worth taking from the first on, and fills a link from the second on.
_FEWEST_MULTIPROCESSORS, _ENOUGH_MULTIPROCESSORS = 16, 24
_STEP_ROWS, _DEPTH = 8, 6


def suits_a_pipeline(message: Message) -> bool:
    whole_words = message.columns * message.itemsize == message.row_bytes
    return message.pipelines and whole_words and message.row_bytes <= _LONGEST_ROW_BYTES


def _multiprocessors_with_room(message: Message, world: int, workspace_bytes: int) -> int:
    """About so many have room for their rings, which take both staging buffers."""
    room = (workspace_bytes - (256 << 10)) // 128 * 26
    gathered = -(-message.gathered_row_bytes // message.row_bytes) if message.shard_residual else 1
    reads = (message.halves != "gather") + gathered * (message.halves != "scatter")
    rounds = 4 * max(1, _STEP_ROWS // world) + -(-_DEPTH // world)
    return room // (rounds * (world - 1) * reads * _LONGEST_ROW_BYTES)


def needs_a_pipeline(
    message: Message, world: int, workspace_bytes: int, multiprocessors: int | None
) -> bool:
    """Whether it is the faster two-shot, for a group that may take so many multiprocessors."""
    if multiprocessors is None or multiprocessors > MULTIPROCESSORS:
        return False
    if not suits_a_pipeline(message):
        return False
    if message.nbytes <= LONG_BYTES or message.row_bytes < _SHORTEST_ROW_BYTES:
        return False
    with_room = _multiprocessors_with_room(message, world, workspace_bytes)
    return with_room >= min(multiprocessors, _FEWEST_MULTIPROCESSORS)


def why_too_slow(
    message: Message, world: int, workspace_bytes: int, multiprocessors: int | None
) -> str:
    """Why the cost model, which counts only the link, does not hold for this message."""
    if message.nbytes <= LONG_BYTES:
        return ""
    long = f"the message has {-(-message.nbytes // 1024):,} KiB, and our kernels fill a link only"
    if not suits_a_pipeline(message) or message.row_bytes < _SHORTEST_ROW_BYTES:
        return (
            f"{long} with plain rows of {_SHORTEST_ROW_BYTES >> 10} to {_LONGEST_ROW_BYTES >> 10} "
            "KiB in whole words"
        )
    room = _multiprocessors_with_room(message, world, workspace_bytes)
    if room < _FEWEST_MULTIPROCESSORS:
        return f"{long} with a larger workspace for {world} ranks"
    if (multiprocessors or _ENOUGH_MULTIPROCESSORS) < _ENOUGH_MULTIPROCESSORS:
        return f"{long} from {_ENOUGH_MULTIPROCESSORS} multiprocessors on"
    return ""
