"""Byte counts as people write and read them."""

import re
from decimal import Decimal

from gpud.errors import Invalid

LARGEST = 2**60
_SIZE = re.compile(r"(\d{1,20}|\d{0,20}\.\d{1,20}) ?(?:([kmgt])(i?))?(b?)", re.IGNORECASE | re.ASCII)


def parse_size(size: str | int) -> int:
    """`4GB` is decimal. `4GiB` is binary, and so is `4G`, as in systemd."""
    match = _SIZE.fullmatch(" ".join(str(size).split()))
    if "," in str(size):
        raise Invalid(f"{size!r} has a comma, which may mark decimals or thousands; write 1.5GB or 1500MB")
    if not match:
        raise Invalid(f"{size!r} is not a size; write it like 4GiB, 1.5GB or 1048576")
    number, prefix, binary, suffix = match.groups()
    if "." in number and not prefix:
        raise Invalid(f"{size!r} is not a whole number of bytes; add a unit, as in {number}GiB")
    base = 1000 if suffix and not binary else 1024
    count = int(Decimal(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
    if count > LARGEST:
        raise Invalid(f"{size!r} is larger than any memory")
    return count


def format_size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.99995 * scale:  # what would round to 1000.0 of the next unit
            return f"{count / scale:.{2 if count < 9.995 * scale else 1}f} {unit}"
    return f"{count:.0f} B"
