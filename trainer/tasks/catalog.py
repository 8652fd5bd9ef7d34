"""The tasks, by the family that a model's spec names."""

from shardrec.models import catalog
from shardrec.trainer.config.schema import Config
from shardrec.trainer.tasks.item_embeddings import airbnb, deepwalk, item2vec, pinsage
from shardrec.trainer.tasks.next_item import task as next_item
from shardrec.trainer.tasks.ranking import task as ranking
from shardrec.trainer.tasks.task import Task

TASKS = {
    "ranking": ranking.TASK,
    "youtube_dnn": next_item.TASK,
    "item2vec": item2vec.TASK,
    "airbnb": airbnb.TASK,
    "deepwalk": deepwalk.TASK,
    "eges": deepwalk.EGES,
    "pinsage": pinsage.TASK,
}


def task_of(config: Config) -> Task:
    return TASKS[catalog.find(config.model.name).family]
