"""Lists that were padded to one length."""

import numpy as np
import pyarrow as pa
import pytest

from shardrec.models.inputs import weights_key
from shardrec.trainer.config.features import Feature
from shardrec.trainer.config.loading import load_config
from tests.support.logs import click_log, encoded, fitted

RANDOM = np.random.default_rng(0)
LISTS = [RANDOM.integers(1, 40, size=length).tolist() for length in RANDOM.integers(0, 6, size=300)]


def padded(lists, value, left=False):
    fills = ([value] * (5 - len(items)) for items in lists)
    return [fill + items if left else items + fill for items, fill in zip(lists, fills)]


@pytest.mark.parametrize("left", [False, True])
def test_named_padding_gives_what_the_plain_lists_give(tmp_path, left):
    kinds = [[item % 2 for item in items] for items in LISTS]  # Here 0 is a real id.
    times = [[item / 7 for item in items] for items in LISTS]
    plain = {"seen": LISTS, "kinds": kinds, "tags": LISTS, "times": times}
    found = []
    for columns, padding in ((plain, None), ({name: padded(lists, 0, left) for name, lists in plain.items()}, 0)):
        features = {
            "seen": {"type": "history", "max_length": 3, "padding": padding},
            "kinds": "history",
            "tags": {"type": "ids", "weights": "times", "max_length": 2, "padding": padding},
        }
        table = click_log(300, **columns)
        found.append(encoded(fitted(tmp_path, table, features=features), table))
    for name in ("seen", "kinds", "tags", weights_key("tags")):
        np.testing.assert_array_equal(found[1][name].values, found[0][name].values, name)
        np.testing.assert_array_equal(found[1][name].offsets, found[0][name].offsets, name)


@pytest.mark.parametrize(("value", "left"), [(0, False), (0, True), (-1, False), (40, True), ("<pad>", False)])
def test_padding_is_pointed_out(tmp_path, caplog, value, left):
    lists = padded([list(map(type(value), items)) for items in LISTS], value, left)
    table, shown = click_log(300, hist_item=lists), f'"{value}"' if isinstance(value, str) else value
    assert list(fitted(tmp_path, table).specs) == ["user", "item", "hist_item"]
    assert f'"hist_item" look padded with {shown}' in caplog.text and f"padding: {shown}}}" in caplog.text
    caplog.clear()
    fitted(tmp_path, table, features={"hist_item": {"type": "ids", "padding": value}})
    assert "padded" not in caplog.text


@pytest.mark.parametrize(("written", "value"), [("0", 0), ("0", "0"), ("-1", -1), ('""', "")])
def test_padding_is_the_same_from_the_command_line_and_from_python(written, value):
    config = load_config(f"features.tags={{type: ids, padding: {written}}}")
    assert config.features["tags"] == Feature(type="ids", padding=value)


def test_a_common_id_is_not_taken_for_padding(tmp_path, caplog):
    fitted(tmp_path, click_log(300, tags=pa.array(list(RANDOM.zipf(2, (300, 5)) - 1)), seen=LISTS))
    assert "padded" not in caplog.text
