import numpy as np
import pytest

from gpud.checkpoint import packer
from gpud.formats.panels import Unpacked
from tests.support.matrices import PANELS, random_numbers


@pytest.mark.parametrize("form", PANELS.values(), ids=PANELS)
def test_bands_make_the_bytes_of_the_plain_packer(form, monkeypatch):
    rows, depth = 75, 512
    monkeypatch.setattr(packer, "BAND_WEIGHTS", 32 * depth)
    numbers = random_numbers(np.random.default_rng(0), form, rows, depth)
    target = np.full(form.sizes(rows, depth)[0], 0xAA, np.uint8)
    for band, part in packer.bands(form, rows, depth, target):
        packer.pack(form, Unpacked(*(None if array is None else array[band] for array in numbers)), part)
    np.testing.assert_array_equal(target, form.pack(numbers))
