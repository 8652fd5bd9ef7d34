import json

import pytest

from tests.stored.curves import FAMILIES, FILE, curve


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_curve_repeats(family, tmp_path):
    stored, now = json.loads(FILE.read_text())[family], curve(family, tmp_path)
    assert now["losses"] == pytest.approx(stored["losses"], rel=2e-5)
    assert {name: now["valid"][name] for name in stored["valid"]} == pytest.approx(stored["valid"], rel=1e-3)
