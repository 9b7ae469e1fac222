import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_each_fault_in_the_manual_names_tests_that_exist():
    rows = re.findall(r"^\| (\d+) \| .+ \| (.+) \|$", (TESTS.parent / "docs" / "testing.md").read_text(), re.MULTILINE)
    numbers = [int(number) for number, _ in rows]
    assert numbers == sorted(numbers) and set(numbers) == set(range(1, numbers[-1] + 1))
    for _, row in rows:
        for named in row.split(", "):
            file, name = named.strip("`").split("::")
            assert f"\ndef {name}(" in (TESTS / file).read_text(), named
