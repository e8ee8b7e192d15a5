"""Numbers and tables in print. Bounds are rounded to the side on which they stay true."""

import decimal
import math
import textwrap


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def rounded(bound: float, *, down: bool, digits: int = 4) -> str:
    if math.isinf(bound):
        return f"{bound}"
    context = decimal.Context(digits, decimal.ROUND_FLOOR if down else decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(repr(bound))):.{digits}g}"


def estimate(value: float, ends: tuple[float, float] | None) -> str:
    """With its interval, unless it is exact or has none."""
    if ends is None or ends[0] == ends[1]:
        return f"{value:.7g}"
    return f"{value:.5g}" if ends == (-math.inf, math.inf) else f"{value:.5g} {interval(ends)}"


def interval(ends: tuple[float, float]) -> str:
    return f"[{rounded(ends[0], down=True, digits=5)}, {rounded(ends[1], down=False, digits=5)}]"


def one_in(share: float | None) -> str:
    return f"{math.floor(1 / (share or 1)):,}"


def filled(text: str) -> str:
    return "\n".join(
        textwrap.fill(line, 100, subsequent_indent="    " * line.startswith(" "))
        for line in text.splitlines()
    )
