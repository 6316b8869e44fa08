"""Reads a CSV of text and label. charset-normalizer finds its encoding, and pandas its delimiter."""

import csv
import io
import sys
import unicodedata
from pathlib import Path

import pandas
from charset_normalizer import from_bytes

TEXT_NAMES = ("text", "sentence", "utterance", "query", "question", "message", "review", "comment", "content", "body")
LABEL_NAMES = ("label", "labels", "category", "class", "intent", "target", "sentiment", "topic", "tag")
#: Any delimiter, every line, and each cell as the text that it is.
AS_IT_STANDS = {"sep": None, "engine": "python", "header": None, "dtype": str, "na_filter": False}
AS_IT_STANDS |= {"skip_blank_lines": False, "skipinitialspace": True}
FIX = "A file that always works is what Excel saves as CSV UTF-8, with the header text,label on its first line."

#: By line number.
Rows = dict[int, list[str]]


class CsvError(ValueError):
    """The file cannot be read in just one way."""


def decode(raw: bytes, encoding: str | None) -> str:
    """Unicode, or else `encoding`. That is by default Windows-1252, which Excel writes in Western countries."""
    found = from_bytes(raw, cp_isolation=["utf_8", "utf_16", "utf_16_le", "utf_32", encoding or "cp1252"]).best()
    if found is None:
        raise CsvError(
            f"it is not text in UTF-8, UTF-16 or {encoding or 'Windows-1252'}. Name its encoding, as in "
            "--encoding cp1251. If it is an Excel workbook, save it as CSV UTF-8."
        )
    if found.encoding == "cp1252" and not encoding:
        print("a file is not Unicode, so it is read as Windows-1252. If it is not, pass --encoding.", file=sys.stderr)
    # Composed, so that a label saved on a Mac equals the same label saved elsewhere.
    return unicodedata.normalize("NFC", str(found))


def read_examples(
    path: str, text_column: str | None = None, label_column: str | None = None, encoding: str | None = None
) -> list[tuple[str, str]]:
    """Each row's text and label. A column is given by its name, or by its number from 1."""
    try:
        text = io.StringIO(decode(Path(path).read_bytes(), encoding), newline=None)
        table = pandas.read_csv(text, **AS_IT_STANDS)
        rows = {line: [cell.strip() for cell in row] for line, row in enumerate(table.fillna("").values, start=1)}
        return take_examples({line: row for line, row in rows.items() if any(row)}, text_column, label_column)
    except OSError as error:
        raise CsvError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except CsvError as error:
        raise CsvError(f"{path}: {error}") from None
    except (ValueError, csv.Error) as error:
        raise CsvError(f"{path}: it is empty, or is not a regular table ({error}). {FIX}") from None


def take_examples(rows: Rows, text_column: str | None, label_column: str | None) -> list[tuple[str, str]]:
    start, text_at, label_at = find_columns(rows, text_column, label_column)
    first, body = rows[start], {line: row for line, row in rows.items() if line >= start}
    text_name, label_name = first[text_at].casefold(), first[label_at].casefold()
    given = [column.casefold() for column in (text_column, label_column) if column and not column.isdecimal()]
    if given or text_name in TEXT_NAMES or label_name in LABEL_NAMES:
        # Files that were joined end to end repeat their header.
        body = {line: row for line, row in body.items() if row != first}
    elif [row[label_at] for row in body.values()].count(first[label_at]) == 1:
        raise CsvError(
            f"cannot tell whether the first row is a header: no other row has the label {first[label_at]!r}. "
            "If it is, pass its names as --text-column and --label-column; if not, add the header text,label."
        )
    for kind, at in (("label", label_at), ("text", text_at)):
        if missing := [line for line, row in body.items() if not row[at]]:
            raise CsvError(f"line {missing[0]} has no {kind}. Fill it in, or remove the row.")
    if not body:
        raise CsvError("it has a header and no rows.")
    return [(row[text_at], " ".join(row[label_at].split())) for row in body.values()]


def find_columns(rows: Rows, text_column: str | None, label_column: str | None) -> tuple[int, int, int]:
    """The table's first line, below any title, and the positions of the text and the label."""
    for line, row in list(rows.items())[:10]:
        text_at, label_at = find_column(row, text_column, TEXT_NAMES), find_column(row, label_column, LABEL_NAMES)
        if text_at is not None and label_at is not None and text_at != label_at:
            return line, text_at, label_at
    if rows and not (text_column and label_column) and len(first := rows[min(rows)]) == 2:
        # Of two columns the text is the first, unless a name says otherwise.
        is_reversed = (
            find_column(first, text_column, TEXT_NAMES) == 1 or find_column(first, label_column, LABEL_NAMES) == 0
        )
        return min(rows), int(is_reversed), int(not is_reversed)
    raise CsvError(
        "it is empty, has one column, or has no header that names its text and its label. "
        f"Pass --text-column and --label-column. {FIX}"
    )


def find_column(header: list[str], given: str | None, usual: tuple[str, ...]) -> int | None:
    names, wanted = [name.casefold() for name in header], usual if given is None else (given.casefold(),)
    found = [at for at, name in enumerate(names) if name == wanted[0]]
    found = found or [at for at, name in enumerate(names) if name in wanted]
    if len(found) > 1:
        raise CsvError(f"columns {found[0] + 1} and {found[1] + 1} both fit. Pass --text-column and --label-column.")
    if not found and given and given.isdecimal() and 1 <= int(given) <= len(names):
        return int(given) - 1
    return found[0] if found else None
