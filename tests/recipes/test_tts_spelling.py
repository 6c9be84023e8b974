import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resilient.recipes.tts.spelling import SYMBOLS, spell_out

READINGS = {
    "No number, no change: it's well-known.": "No number, no change: it's well-known.",
    "0 7 21 105 1,234,567": "zero seven twenty one one hundred five "
    "one million two hundred thirty four thousand five hundred sixty seven",
    "3.14, .5 and -7.": "three point one four, point five and minus seven.",
    "$3.50, $1, £0.02, 5 €": "three dollars fifty cents, one dollar, two pence, five euros",
    "$2.5 million or $5K, not $1999": "two point five million dollars or five thousand dollars, "
    "not one thousand nine hundred ninety nine dollars",
    "1st 22ND 100th": "first twenty second one hundredth",
    "1984, 1900, 1905, 2005, 2024.": "nineteen eighty four, nineteen hundred, nineteen oh five, two thousand five, "
    "twenty twenty four.",
    "the 1990s, 1914-1918": "the nineteen nineties, nineteen fourteen to nineteen eighteen",
    "2024-03-05 at 3:05pm or 10:00": "march fifth, twenty twenty four at three oh five pm or ten o'clock",
    "5-10% of R&D": "five to ten percent of R and D",
    "1/2, 3/4, 2/3": "one half, three quarters, two thirds",
    "007, 555-0123": "zero zero seven, five five five zero one two three",
    "#1 mp3, 2+2=4, 20°C": "number one mp three, two plus two equals four, twenty degrees celsius",
}


@pytest.mark.parametrize("written", READINGS)
def test_numbers_and_symbols_are_read_as_people_read_them(written):
    assert spell_out(written) == READINGS[written]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([*"0129.,:-/ $£¥%&#k\u0663", "00", "19", "th", "9" * 40]), max_size=10).map("".join))
def test_no_digit_or_symbol_is_left_and_a_second_pass_changes_nothing(text):
    spelled = spell_out(text)
    assert not any(c.isdecimal() or c in SYMBOLS for c in spelled)
    assert spell_out(spelled) == spelled
