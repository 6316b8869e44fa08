"""Settings as people type them give the clean form's value, or a message with the cause and the fix."""

from pathlib import Path

import pytest

from potluck import PotluckError
from potluck.config import settings


@pytest.mark.parametrize(
    ("key", "typed", "clean"),
    [
        ("precision", "BF16", "bf16"),
        ("sync", " Local ", "local"),
        ("virtual", "2", 2),
        ("shares", "3:1", "3,1"),
        ("link", "20Mb/s, 80 ms", "20mbit,80ms"),
        ("link", "20MBit/s", "20mbit"),
    ],
)
def test_it_is_read_as_the_clean_form(key, typed, clean):
    assert settings.checked({key: typed}) == settings.checked({key: clean})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r'checkpoint_dir = ".\new\best"', "a backslash starts one.*forward slashes"),
        (r'checkpoint_dir = "C:\Users\me"', "line 1.*forward slashes"),
        ('link = "20MBps"', "a capital B means bytes"),
        ('link = "2.5 MB/s"', "a capital B means bytes"),
        ("precision = bf16", 'line 1.*precision = "bf16"'),
        ('virtual = "0"', "1 or more"),
    ],
)
def test_what_is_ambiguous_is_explained(line, message):
    Path("potluck.toml").write_text(line)
    with pytest.raises(PotluckError, match=message):
        settings.read_file()
