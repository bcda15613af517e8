"""Tables for a terminal."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Aligned columns: the first `left` to the left, and the rest to the right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def microseconds(us: float, spread_us: float, clock: str) -> str:
    """A time and its spread, or its source if no clock gave it. A star marks the host's clock."""
    if us <= 0:
        return "lost in noise"
    digits = 2 if us < 100 else 0
    if clock not in ("device", "host"):
        return f"{us:.{digits}f} {clock}"
    return f"{us:.{digits}f}±{spread_us:.{digits}f}{'*' if clock == 'host' else ''}"


def duration(us: float) -> str:
    """Three digits, in the unit that suits them."""
    scale, unit = (1e6, "s") if us >= 999_500 else (1e3, "ms") if us >= 999.5 else (1, "µs")
    return f"{us / scale:.3g} {unit}"
