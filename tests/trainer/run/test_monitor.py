"""Which validation counts as the best."""

import pytest

from shardrec.models.errors import UserError
from shardrec.trainer.metrics.grouped import GroupedMetrics
from shardrec.trainer.metrics.metric import find_metric
from shardrec.trainer.metrics.pointwise import BinaryMetrics, RegressionMetrics
from shardrec.trainer.run.progress import Progress
from shardrec.trainer.train import train
from tests.support.resuming import after_step
from tests.support.runs import make_config

KNOWN = (*BinaryMetrics.METRICS, *RegressionMetrics.METRICS, *GroupedMetrics.metrics(5))


@pytest.mark.parametrize(
    ("names", "best"), [("calibration", 0.97), ("auc gauc hr@5 ndcg@5 r2", 1.4), ("logloss ne rmse mae", 0.6)]
)
def test_the_best_follows_the_metrics_direction(names, best):
    for name in names.split():
        progress = Progress()
        for value in (1.2, 0.6, 0.97, 1.4, 1.05):
            progress.update_best({name: value}, find_metric(name, KNOWN))
        assert progress.best == {name: best}


@pytest.mark.parametrize("name", ["rows", "groups", "gauc", "rmse"])
def test_what_validation_does_not_measure_is_refused_before_the_first_step(name, clicks, tmp_path):
    config = make_config(clicks / "train", tmp_path, data__valid=clicks / "valid", train__monitor=name)
    with pytest.raises(UserError, match=f'no metric "{name}"'):
        train(config, hooks=after_step(1, lambda _: 1 / 0))
