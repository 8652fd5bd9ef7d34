"""Which validation counts as the best."""

import pytest

from shardrec.models.errors import UserError
from shardrec.trainer.run.progress import Progress


@pytest.mark.parametrize(("monitor", "best"), [("calibration", 0.97), ("auc", 1.4), ("logloss", 0.6), ("ndcg@5", 1.4)])
def test_the_best_follows_the_metrics_direction(monitor, best):
    progress = Progress()
    for value in (1.2, 0.6, 0.97, 1.4, 1.05):
        progress.judge({monitor: value}, monitor)
    assert progress.best == {monitor: best}


@pytest.mark.parametrize("count", ["rows", "groups", "groups_skipped"])
def test_a_count_cannot_be_monitored(count):
    with pytest.raises(UserError, match=f'no metric "{count}"'):
        Progress().judge({"auc": 0.7, count: 5}, count)
