from collections.abc import Callable, Sequence


def as_table(rows: Sequence[Sequence[str]], align: Callable[[str, int], str] = str.rjust) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(align, row, widths)).rstrip() for row in rows)
