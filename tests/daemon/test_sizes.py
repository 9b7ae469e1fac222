import pytest

from gpud.errors import Invalid
from gpud.sizes import format_size, parse_size


def test_parsing():
    sizes = {"4GiB": 2**32, "4G": 2**32, "4GB": 4 * 10**9, " 1.5 mb ": 1_500_000, "2Ki": 2048, "7B": 7, 12: 12}
    assert {text: parse_size(text) for text in sizes} == sizes


@pytest.mark.parametrize("text", ["", "GB", "-1", "1e9", "1,5GB", "4 gigs", "9999999TiB"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(Invalid, match=repr(text)):
        parse_size(text)


def test_formatting():
    texts = {0: "0 B", 999: "999 B", 1000: "1.00 kB", 9999: "10.0 kB", 999_999: "1.00 MB", 57.94e9: "57.9 GB"}
    assert {count: format_size(count) for count in texts} == texts
