import json
import random
import re

import pytest

from gpud.api.http import json_bodies
from gpud.api.http.json_bodies import CONTAINERS, FRACTIONS, STRINGS, VALUES, JsonAllowance, parse_fields, split_fields
from gpud.errors import Invalid

AWKWARD = ["\\", '"', "\ud83c", "\udf89", "🎉", "é", "ud83c", "[", "{", ",", "1.0e5", "\n", "a"]


@pytest.fixture
def texts(monkeypatch):
    """Each is cut into many slices."""
    monkeypatch.setattr(json_bodies, "_SLICE_BYTES", 29)
    rng = random.Random(0)
    return ["".join(rng.choices(AWKWARD, k=rng.randrange(40))) for _ in range(300)]


def test_a_lone_surrogate_becomes_a_replacement_character_and_nothing_else_changes(texts):
    for text in texts:
        meant = re.sub("[\ud800-\udfff]", "\ufffd", json.loads(json.dumps(text)))
        assert parse_fields(split_fields(json.dumps({text: [text]}).encode())) == {meant: [meant]}


def test_only_what_is_outside_strings_is_counted(texts):
    exact = {VALUES: 4, CONTAINERS: 3, STRINGS: 3, FRACTIONS: 1}
    for text in texts:
        data = json.dumps({text: [text, 1.5, [True], text]}).encode()
        JsonAllowance(exact).admit(data)
        for kind, count in exact.items():
            with pytest.raises(Invalid, match=f"at most {count - 1} {kind}"):
                JsonAllowance(exact | {kind: count - 1}).admit(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"a": ' + b"9" * 101 + b"}", "100 digits"),
        (b'{"a": [' + b"1e-320," * 2**16 + b"0]}", "32768 decimal points and exponents"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b'{"a": "\\ud83c\0\0"}', "not a JSON object"),
        (b'{"a": ' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(data, cause):
    with pytest.raises(Invalid, match=cause):
        parse_fields(split_fields(data))
