"""A user's class chooses the task that feeds and judges it."""

import pytest

from shardrec.models import catalog
from shardrec.models.errors import UserError
from shardrec.models.inputs import Schema
from shardrec.models.ranking.dnn import DNN
from shardrec.models.retrieval.catalog import YouTubeOptions
from shardrec.models.retrieval.youtube_dnn import YouTubeDNN
from shardrec.trainer.config.loading import override
from shardrec.trainer.train import train
from tests.support.tastes import config_of, write_all


class OwnRetriever(YouTubeDNN):
    family = "youtube_dnn"

    def __init__(self, schema: Schema, options: YouTubeOptions) -> None:
        super().__init__(schema, options)


class Stranger(DNN):
    family = "clustering"


class Unequipped(DNN):
    family = "youtube_dnn"


def test_a_users_retriever_trains_as_the_built_in_one(tmp_path):
    config = config_of("youtube_dnn", write_all(tmp_path), tmp_path / "built_in", train__epochs=1)
    own = override(config, {"model.name": f"{__name__}:OwnRetriever", "out": str(tmp_path / "own")})
    assert train(own)["valid"] == train(config)["valid"]


@pytest.mark.parametrize(
    ("name", "message"), [("Stranger", "There are: ranking, youtube_dnn"), ("Unequipped", "YouTubeOptions")]
)
def test_a_family_must_exist_and_have_its_options(name, message):
    with pytest.raises(UserError, match=message):
        catalog.find(f"{__name__}:{name}")
