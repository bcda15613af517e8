"""When our kernels fill a link, and which calls take the pipelined exchange for that.

ffi/shared/pipeline.h has its schedule.
"""

from jax_custom_ar._planner._exchanges import Message

# These are tuned on Hopper, behind the simulated link.

# Up to here latency counts most.
LONG_BYTES = 2 << 20
MULTIPROCESSORS = 48  # a pipeline's budget
# The two-shot that polls every word fills a link with so many, and starts sooner. A pipeline then
# gains only from this length on, and only if no rank runs the epilogue on all rows.
_POLLING_MULTIPROCESSORS, _PIPELINED_BYTES = 96, 64 << 20
# A block holds a row in registers. A shorter row would leave its multiprocessor mostly idle.
_LONGEST_ROW_BYTES = 16 << 10
_SHORTEST_PIPELINED_ROW_BYTES, _SHORTEST_POLLED_ROW_BYTES = 2 << 10, 1 << 10
# A pipeline is worth taking from the first on, and fills a link from the second on.
_FEWEST_MULTIPROCESSORS, _ENOUGH_MULTIPROCESSORS = 16, 24
_STEP_ROWS, _DEPTH = 8, 6


def suits_a_pipeline(message: Message) -> bool:
    whole_words = message.columns * message.itemsize == message.row_bytes
    return message.pipelines and whole_words and message.row_bytes <= _LONGEST_ROW_BYTES


def multiprocessors_with_room(message: Message, world: int, workspace_bytes: int) -> int:
    """About so many have room for their rings, which take both staging buffers of a channel."""
    room = (workspace_bytes - (512 << 10)) // 128 * 26
    gathered = -(-message.gathered_row_bytes // message.row_bytes) if message.shard_residual else 1
    reads = (message.halves != "gather") + gathered * (message.halves != "scatter")
    rounds = 4 * max(1, _STEP_ROWS // world) + -(-_DEPTH // world)
    return room // (rounds * (world - 1) * max(reads, 1) * _LONGEST_ROW_BYTES)


def needs_a_pipeline(
    message: Message, world: int, workspace_bytes: int, multiprocessors: int | None
) -> bool:
    """Whether it is the faster two-shot, for a group that may take so many multiprocessors."""
    suits = suits_a_pipeline(message) and message.row_bytes >= _SHORTEST_PIPELINED_ROW_BYTES
    if message.nbytes <= LONG_BYTES or not suits:
        return False
    with_room = multiprocessors_with_room(message, world, workspace_bytes)
    if multiprocessors is not None and multiprocessors < _POLLING_MULTIPROCESSORS:
        return with_room >= min(multiprocessors, _FEWEST_MULTIPROCESSORS)
    light = message.shard_residual or not message.epilogue
    return light and message.nbytes >= _PIPELINED_BYTES and with_room >= _FEWEST_MULTIPROCESSORS


def why_too_slow(
    message: Message, world: int, workspace_bytes: int, multiprocessors: int | None, linked: bool
) -> str:
    """Why the cost model, which counts only the link, does not hold for this message."""
    if message.nbytes <= LONG_BYTES:
        return ""
    long = f"the message has {-(-message.nbytes // 1024):,} KiB, and our kernels fill a link only"
    count = multiprocessors or _POLLING_MULTIPROCESSORS
    polls = count >= _POLLING_MULTIPROCESSORS
    shortest = _SHORTEST_POLLED_ROW_BYTES if polls else _SHORTEST_PIPELINED_ROW_BYTES
    if not suits_a_pipeline(message) or message.row_bytes < shortest:
        sizes = f"{shortest >> 10} to {_LONGEST_ROW_BYTES >> 10} KiB"
        return f"{long} with plain rows of {sizes} in whole words"
    if multiprocessors_with_room(message, world, workspace_bytes) < _FEWEST_MULTIPROCESSORS:
        return f"{long} with a larger workspace for {world} ranks"
    # Ranks on one GPU have no link to fill, and XLA's collectives share that GPU too.
    enough = _ENOUGH_MULTIPROCESSORS if linked else _FEWEST_MULTIPROCESSORS
    if count < enough:
        return f"{long} from {enough} multiprocessors on"
    return ""
