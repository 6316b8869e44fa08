"""The example's CSV reader, on files as people save them."""

import pytest
from labelled_csv import CsvError, read_examples

ROWS = [("Où est ma carte?", "card"), ('Fees, "hidden"; why', "fee"), ("Lost it", "card"), ("£5 again", "fee")]
COMMAS = 'text,label\nOù est ma carte?,card\n"Fees, ""hidden""; why",fee\nLost it,card\n£5 again,fee\n'
SEMICOLONS = 'Text;Category\nOù est ma carte?;card\n"Fees, ""hidden""; why";fee\nLost it;card\n£5 again;fee\n'


def read(tmp_path, content, **options):
    (tmp_path / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples("data.csv", **options)


@pytest.mark.parametrize(
    "content",
    [
        COMMAS,
        COMMAS.encode("utf-8-sig"),
        COMMAS.encode("utf-16"),
        COMMAS.encode("utf-16-le"),
        COMMAS.replace("\n", "\r"),
        COMMAS.replace("\n", ",,\n\n,,,\n"),
        COMMAS.replace("ù", "u\u0300"),
        COMMAS.partition("\n")[2],
        COMMAS.replace("Lost", "text,label\nLost"),
        SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
        "sep=;\n" + SEMICOLONS,
        "Support messages, May\n\n" + COMMAS,
        "label\ttext\n" + "".join(f"{label}\t{text}\n" for text, label in ROWS),
        ",id,text,label\n" + "".join(f"{n},{n},{line}\n" for n, line in enumerate(COMMAS.splitlines()[1:])),
    ],
)
def test_the_same_rows_come_out(tmp_path, content):
    assert read(tmp_path, content) == ROWS


@pytest.mark.parametrize("content", [COMMAS.encode("cp1252"), COMMAS.encode() + "déjà,fee\n".encode("cp1252")])
def test_a_guess_at_the_encoding_is_said(tmp_path, capsys, content):
    read(tmp_path, content)
    assert "read as Windows-1252" in capsys.readouterr().err


def test_a_text_may_span_lines(tmp_path):
    assert read(tmp_path, 'text,label\r\n"one\r\ntwo",a\r\n') == [("one\ntwo", "a")]


def test_options_settle_what_is_ambiguous(tmp_path):
    content = "номер,фраза,тема\n1,где моя карта,карта\n".encode("cp1251")
    assert read(tmp_path, content, text_column="фраза", label_column="3", encoding="cp1251") == [
        ("где моя карта", "карта")
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("text,label\n", "no rows"),
        ("just one column\nof text\n", "one column"),
        (b"PK\x03\x04...", "Excel"),
        ("text,label\nhello, world,a\n", "2 fields in line 2, saw 3"),
        ("text,label\nfine,a\nhello,\n", "line 3 has no label"),
        ('text,label\n"open,a\nnext,b\n', "not a regular table"),
        ("a,b,c\n1,2,3\n", "--text-column and --label-column"),
        ("text,label,label\nx,a,b\n", "both fit"),
        ("first,odd\nsecond,a\nthird,a\nfourth,a\n", "whether the first row is a header"),
        ("text,label\nгде моя карта,a\n".encode("cp1251"), "--encoding"),
    ],
)
def test_the_cause_is_named(tmp_path, content, message):
    with pytest.raises(CsvError, match=f"data.csv: .*{message}"):
        read(tmp_path, content)
