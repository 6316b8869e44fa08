"""Reads a CSV of text and label, as people save them. Whatever is ambiguous raises an error that names the cause."""

import codecs
import csv
import io
import re
import sys
import unicodedata
from collections import Counter
from pathlib import Path

from charset_normalizer import from_bytes

TEXT_NAMES = ("text", "sentence", "utterance", "query", "question", "message", "review", "comment", "content", "body")
LABEL_NAMES = ("label", "labels", "category", "class", "intent", "target", "sentiment", "topic", "tag")
DELIMITERS = ",;\t|"
# UTF-32 first, because its little-endian mark starts with UTF-16's.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
NOT_TEXT = {b"PK\x03\x04": "an Excel or zip file", b"\xd0\xcf\x11\xe0": "an Excel file", b"\x1f\x8b": "compressed"}

Row = tuple[int, list[str]]


class CsvError(ValueError):
    """The file cannot be read in just one way."""


def read_examples(
    path: str, text_column: str | None = None, label_column: str | None = None, encoding: str | None = None
) -> list[tuple[str, str]]:
    """Each row's text and label. A column is given by its name, or by its number from 1."""
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise CsvError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        rows = split_rows(decode(raw, encoding))
        text_at, label_at, has_header = find_columns(rows, text_column, label_column)
        return take_examples(rows, text_at, label_at, has_header)
    except CsvError as error:
        raise CsvError(f"{path}: {error}") from None


def decode(raw: bytes, encoding: str | None) -> str:
    for start, kind in NOT_TEXT.items():
        if raw.startswith(start):
            raise CsvError(f"it is {kind}, not a CSV. Save or unpack it as CSV UTF-8.")
    # The file's own mark outranks --encoding, which may be meant for the other file.
    known = next((name for mark, name in MARKS if raw.startswith(mark)), None)
    known = "utf-8" if raw.startswith(codecs.BOM_UTF8) else known or encoding
    if known is None and raw.count(0) > len(raw) / 5:
        known = "utf-16-le" if raw[1::2].count(0) > raw[::2].count(0) else "utf-16-be"
    try:
        text = raw.decode(known or "utf-8")
    except LookupError:
        raise CsvError(f"--encoding {encoding} is unknown. Use a name such as utf-8 or cp1252.") from None
    except UnicodeError:
        if known:
            raise CsvError(
                f"it is not valid {known}: it is damaged, or in another encoding. Save it as UTF-8."
            ) from None
        text = decode_western(raw)
    if "\0" in text:
        raise CsvError("it holds NUL bytes, so it is damaged or not text. Save it again as CSV UTF-8.")
    # Composed, so that a label saved on a Mac equals the same label saved elsewhere.
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").rstrip("\x1a"))


def decode_western(raw: bytes) -> str:
    """Windows-1252, which Excel writes in Western countries. Any bytes decode as it, so check that they read well."""
    as_utf8 = raw.decode("utf-8", "replace")
    bad = as_utf8.count("\ufffd")
    if sum(not letter.isascii() for letter in as_utf8) - bad >= bad:
        line = as_utf8[: as_utf8.index("\ufffd")].count("\n") + 1
        raise CsvError(f"it is UTF-8 in part, but line {line} is not: it mixes encodings. Save all of it as UTF-8.")
    text = raw.decode("cp1252", "replace")
    foreign = sum(not letter.isascii() for letter in text)
    # Other alphabets come out as long runs of accents, or as symbols inside words.
    garbled = re.findall(r"[^\x00-\x7f]{4,}|[^\W\d][\ufffdƒ†‡ˆ‰¤¥¦§¨¬¯±³¶¸¹¼½¾¿][^\W\d]|[a-z][ŽŠŒŸ]", text)
    if "\ufffd" in text or sum(map(len, garbled)) > foreign / 10:
        guess = from_bytes(raw).best()
        example = guess.encoding if guess else "cp1251"
        raise CsvError(f"its encoding is not UTF-8 or Windows-1252. Name it (perhaps --encoding {example}).")
    return text


def split_rows(text: str) -> list[Row]:
    """Rows with their line numbers, split at the one delimiter that gives a regular table."""
    csv.field_size_limit(2**31 - 1)
    candidates = DELIMITERS
    if hint := re.match(r"\"?sep=(.)\"?(?=[\r\n])", text):
        candidates, text = hint[1], text[hint.end() :]
    text = without_title(text)
    if not text.strip(DELIMITERS + " \r\n"):
        raise CsvError("it is empty. It needs a text and a label on each row.")
    first_line = next(line for line in text.splitlines() if line.strip(DELIMITERS + " "))
    tables, faults = {}, []
    for delimiter in sorted(candidates, key=lambda delimiter: -first_line.count(delimiter)):
        try:
            rows = parse(text, delimiter)
        except CsvError as fault:
            faults.append(fault)
            continue
        if len(rows[0][1]) > 1:
            tables[delimiter] = rows
    if len(tables) > 1:
        named = {d: rows for d, rows in tables.items() if set(TEXT_NAMES + LABEL_NAMES) & set(names_in(rows))}
        if len(named) != 1:
            choices = " and ".join(map(repr, tables))
            raise CsvError(f"both {choices} could be its delimiter. Add a first line such as sep=; to say which.")
        tables = named
    if tables:
        return next(iter(tables.values()))
    if faults and any(delimiter in first_line for delimiter in candidates):
        raise faults[0]
    raise CsvError("its first row has one column. It needs a text and a label, with , ; | or a tab between them.")


def without_title(text: str) -> str:
    """Blanks any title above a header that names both columns. The lines keep their numbers."""
    lines = io.StringIO(text, newline="").readlines()
    for number, line in enumerate(lines[:10]):
        names = {name.strip().strip('"').casefold() for name in re.split(f"[{DELIMITERS}]", line)}
        if names & set(TEXT_NAMES) and names & set(LABEL_NAMES):
            if "".join(lines[:number]).strip(DELIMITERS + " \r\n"):
                print(f"skipping the {number} line(s) above the header {line.strip()!r}", file=sys.stderr)
            return "\n" * number + "".join(lines[number:])
    return text


def parse(text: str, delimiter: str) -> list[Row]:
    # Tab-separated files often leave quotes as they are.
    try:
        return parse_quoted(text, delimiter, csv.QUOTE_MINIMAL)
    except CsvError:
        if delimiter != "\t":
            raise
    return parse_quoted(text, delimiter, csv.QUOTE_NONE)


def parse_quoted(text: str, delimiter: str, quoting: int) -> list[Row]:
    lines = io.StringIO(text, newline=None)
    # Spaces after a row's closing quote are an editor's doing.
    cleaned = (re.sub(r'"[ \t]+$' if delimiter != "\t" else r'" +$', '"', line) for line in lines)
    reader = csv.reader(cleaned, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    rows: list[Row] = []
    line = 1
    try:
        for fields in reader:
            if any(fields := [field.strip() for field in fields]):
                rows.append((line, fields))
            line = reader.line_num + 1
    except csv.Error:
        raise CsvError(
            f'line {line} has a quote that is not closed, or stray. Write a quote in a text as "".'
        ) from None
    if not rows:
        raise CsvError("it is empty. It needs a text and a label on each row.")
    width = max(at for at, field in enumerate(rows[0][1], start=1) if field)
    for line, fields in rows:
        if any(fields[width:]) or len(fields) < min(width, 2):
            raise CsvError(
                f"line {line} has {len(fields)} field(s), but the first row has {width}. "
                f"Give each row a text and a label, and put quotes around a text that holds {delimiter!r}."
            )
    return [(line, (fields + [""] * width)[:width]) for line, fields in rows]


def names_in(rows: list[Row]) -> list[str]:
    return [field.casefold() for field in rows[0][1]]


def find_columns(rows: list[Row], text_column: str | None, label_column: str | None) -> tuple[int, int, bool]:
    """The text's column, the label's, and whether the first row is a header."""
    names = names_in(rows)
    text_at, text_named = find_column(names, text_column, TEXT_NAMES, "--text-column")
    label_at, label_named = find_column(names, label_column, LABEL_NAMES, "--label-column")
    if len(names) == 2 and text_at is None and label_at is None:
        label_at = repeating_column(rows)
    if len(names) == 2 and (text_at is None) != (label_at is None):
        text_at, label_at = (1 - label_at, label_at) if text_at is None else (text_at, 1 - text_at)
    if text_at is None or label_at is None or text_at == label_at:
        raise CsvError(
            f"cannot tell the text from the label among {', '.join(repr(name[:30]) for name in rows[0][1])}. "
            "Pass --text-column and --label-column, or head the columns text and label."
        )
    first_label, others = rows[0][1][label_at], Counter(fields[label_at] for _, fields in rows[1:])
    if text_named or (label_named and first_label not in others):
        return text_at, label_at, True
    if first_label in others or first_label.isdecimal():
        return text_at, label_at, False
    if others and (all(label.isdecimal() for label in others) or min(others.values()) >= 5):
        return text_at, label_at, True
    raise CsvError(
        f"cannot tell whether the first row is a header: no other row has the label {first_label!r}. "
        "If it is, pass its names as --text-column and --label-column; if not, add the header text,label."
    )


def find_column(names: list[str], given: str | None, usual: tuple[str, ...], flag: str) -> tuple[int | None, bool]:
    """A column's position, and whether it was found by its name."""
    wanted = usual if given is None else (given.casefold(),)
    found = [at for at, name in enumerate(names) if name == wanted[0]]
    found = found or [at for at, name in enumerate(names) if name in wanted]
    if len(found) > 1:
        raise CsvError(f"columns {' and '.join(f'{at + 1} ({names[at]})' for at in found)} both fit. Pass {flag}.")
    if found:
        return found[0], True
    if given is None:
        return None, False
    if given.isdecimal() and 1 <= int(given) <= len(names):
        return int(given) - 1, names[int(given) - 1] in usual
    raise CsvError(f"{flag} is {given}, but the columns are {', '.join(name[:30] for name in names)}.")


def repeating_column(rows: list[Row]) -> int | None:
    """Labels repeat, and texts hardly do."""
    left, right = (len({fields[at] for _, fields in rows}) for at in (0, 1))
    if min(left, right) * 1.5 > max(left, right):
        return None
    return 0 if left < right else 1


def take_examples(rows: list[Row], text_at: int, label_at: int, has_header: bool) -> list[tuple[str, str]]:
    # Files that were joined end to end repeat their header.
    body = [(line, fields) for line, fields in rows if not has_header or fields != rows[0][1]]
    for kind, at in (("label", label_at), ("text", text_at)):
        if missing := [line for line, fields in body if not fields[at]]:
            more = f" (nor have {len(missing) - 1} more rows)" if len(missing) > 1 else ""
            raise CsvError(f"line {missing[0]} has no {kind}{more}. Fill it in, or remove the row.")
    if not body:
        raise CsvError("it has a header and no rows.")
    return [(fields[text_at], " ".join(fields[label_at].split())) for _, fields in body]
