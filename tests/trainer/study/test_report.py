"""`shardrec report`."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from shardrec.launch import api
from shardrec.launch.cli import app
from shardrec.models.errors import UserError

SIGNAL = '<script>alert("{{ 7 * 7 }}")</script>'
VALUES = ["<img src=x onerror=alert(1)>", "$\\frac{$ & </table>"]
QUICK = ["tables.backend=plain", "train.epochs=2", "train.batch_size=100", "model.name=fm"]


class Page(HTMLParser):
    """What a browser would make of the page: its tags, its links, and each table's rows by their first cell."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.titles, self.tables, self.cell = set(), [], [], [], False
        self.text = Path(path).read_text()
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.titles += [value for name, value in attributes if name == "alt"]
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        self.cell |= tag in ("td", "th")

    def handle_endtag(self, tag):
        self.cell &= tag not in ("td", "th")

    def handle_data(self, data):
        if self.cell:
            self.tables[-1][-1].append(data)

    def table(self, heading):
        return {row[0]: row[1:] for row in next(rows for rows in self.tables if rows[0][0] == heading)[1:]}


def frame(rows, seed, users):
    random = np.random.default_rng(seed)
    signal = random.integers(0, 2, rows)
    lengths = random.integers(0, 3, rows)
    return pd.DataFrame(
        {
            SIGNAL: np.array(VALUES)[signal],
            "user_id": np.arange(rows) % users,
            "noise": np.where(random.random(rows) < 0.1, np.nan, random.random(rows)),
            "item": random.integers(0, 5, rows),
            "kind": random.integers(0, 5, rows),
            "hist_item": [random.integers(0, 5, n) for n in lengths],
            "hist_kind": [random.integers(0, 5, n) for n in lengths],
            "label": signal ^ (random.random(rows) < 0.1),
        }
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / "<b>run"
    api.train(*QUICK, train=frame(2000, 0, users=75), valid=frame(1000, 1, users=100), out=out)
    return out


def test_the_page_is_right_self_contained_and_keeps_text_as_text(run):
    page, valid = Page(api.report(run)), frame(1000, 1, users=100)
    assert not page.tags & {"script", "b", "link", "iframe"}
    assert page.titles == ["Loss", "Validation auc", "ROC curve", "Calibration"]
    assert len(page.links) == 4 and all(link.startswith("data:image/svg+xml") for link in page.links)
    assert (run / "plan.txt").read_text().split()[0] in page.text and "Waiting for data" in page.text

    importance = {name: float(cells[0]) for name, cells in page.table("column").items()}
    assert next(iter(importance)) == SIGNAL and importance.pop(SIGNAL) > 0.3 > 0.03 > max(importance.values())
    assert "hist_item + hist_kind" in importance
    assert page.table("feature")["user_id"] == ["75", "0.0%", "25.0%"]
    assert {name: cells[0] for name, cells in page.table("user_id").items()} == {
        "(known ids)": "750",
        "(unseen or rare ids)": "250",
    }
    assert sum(int(cells[0]) for cells in page.table("noise").values()) == 1000

    valid["score"] = api.predict(run, valid)["score"].to_numpy()
    for value, rows in valid.groupby(SIGNAL):
        expected = [len(rows), rows.label.mean(), rows.score.mean(), roc_auc_score(rows.label, rows.score)]
        assert list(map(float, page.table(SIGNAL)[value][:4])) == pytest.approx(expected, abs=1e-3)


def test_other_data_and_a_segment_that_is_no_feature(run, tmp_path):
    days = pd.to_datetime("2024-01-01") + pd.to_timedelta(np.arange(40), "D")
    frame(40, 2, users=5).assign(day=days, label=0).to_parquet(tmp_path / "new.parquet")
    words = ["report", str(run), "--data", f"{tmp_path}/new.parquet", "--segment", "day", "--out", f"{tmp_path}/p.html"]
    CliRunner().invoke(app, words, catch_exceptions=False)
    page = Page(tmp_path / "p.html")
    assert [cells[0] for cells in page.table("day").values()] == ["10"] * 4 and "ROC curve" not in page.titles


def test_only_a_report_is_replaced(run, tmp_path):
    (tmp_path / "page.html").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        api.report(run, out=tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text() == "mine"
    with pytest.raises(UserError, match='Did you mean "noise"'):
        api.report(run, segments="nois")


def test_ratings_without_validation(tmp_path):
    ratings = frame(500, 0, users=5).assign(label=lambda rows: rows["item"] + 0.5)
    api.train(*QUICK, "train.objective=squared_error", train=ratings, out=tmp_path / "run")
    page = Page(api.report(tmp_path / "run"))
    assert page.titles == ["Loss", "Calibration"] and "flatter" in page.text
    assert next(iter(page.table("column"))) == "item"
