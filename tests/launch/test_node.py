"""What a node does for its ranks."""

import os
import resource
from unittest import mock

import pytest

from shardrec.launch import node


@pytest.mark.parametrize(
    ("mounted", "before", "after"),
    [
        (True, "", "{driver}"),
        (True, "/lib", "/lib:{driver}"),
        (True, "{driver}:/lib", "{driver}:/lib"),
        (False, "", ""),
    ],
)
def test_a_gpu_node_shows_its_ranks_the_mounted_driver(tmp_path, monkeypatch, mounted, before, after):
    driver = str(tmp_path if mounted else tmp_path / "absent")
    monkeypatch.setattr(node, "_GKE_DRIVER", driver)
    with mock.patch.dict(os.environ, LD_LIBRARY_PATH=before.format(driver=driver)):
        node._prepare_gpus()
        assert (os.environ["SHARDREC_DEVICE"], os.environ["LD_LIBRARY_PATH"]) == ("cuda", after.format(driver=driver))


def test_a_gpu_node_lets_its_ranks_pin_all_the_memory_they_may():
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, most))
    with mock.patch.dict(os.environ):
        node._prepare_gpus()
    assert resource.getrlimit(resource.RLIMIT_MEMLOCK) == (most, most)
