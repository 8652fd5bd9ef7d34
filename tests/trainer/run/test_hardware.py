import pytest
import torch

from shardrec.models import catalog
from shardrec.models.errors import UserError
from shardrec.models.inputs import IdFeature, Schema
from shardrec.models.network import Network
from shardrec.models.objectives import Binary
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.config.schema import TrainConfig
from shardrec.trainer.run import hardware
from tests.support.exports import OWN_MODEL

SINGLE = (IdFeature("a", "a", 7), IdFeature("b", "b", 5))


def network_of(name, features=SINGLE, **options):
    return Network(catalog.build(Schema(features), catalog.find(name).options(name=name, **options)), Binary())


def is_compiled(name, features=SINGLE, examples=10**9, precision="bf16"):
    network = network_of(name, features)
    line = hardware.tune_network(network, TrainConfig(precision=precision, batch_size=1), Ranks(), examples)
    assert line.endswith("compiled" if network.compiled else "eager")
    return network.compiled


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    monkeypatch.setattr(hardware, "_can_compile", lambda device: True)


def test_only_long_runs_of_fixed_shapes_are_compiled():
    assert is_compiled("deepfm")
    assert not is_compiled("deepfm", examples=10**6)
    assert not is_compiled("deepfm", (*SINGLE, IdFeature("tags", "tags", 9, "max")))


@pytest.mark.parametrize("name", ["afm", "autoint", "xdeepfm"])
def test_tiled_layers_stay_eager_on_a_cpu(name):
    assert not is_compiled(name)


@pytest.mark.parametrize("convolutions", [True, False])
def test_fp32_stays_eager_where_products_are_convolutions(convolutions, monkeypatch):
    monkeypatch.setattr("shardrec.models.ops.linear.AS_CONVOLUTION", convolutions)
    assert is_compiled("deepfm", precision="fp32") != convolutions


def test_the_compiler_keeps_to_the_ranks_threads(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.compile_threads", 32)
    assert is_compiled("deepfm") and torch._inductor.config.compile_threads == torch.get_num_threads()


def on_a_gpu(network, steps=1, **settings):
    config = TrainConfig(precision="bf16", batch_size=1024, **settings)
    hardware.tune_network(network, config, Ranks(device=torch.device("cuda")), steps * 1024)
    return network


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(hardware, "describe_device", str)
    monkeypatch.setattr("shardrec.models.ops.gru.has_triton", lambda: True)


HISTORY = (*SINGLE, IdFeature("past", "a", 7, "mean", history="history"))


def test_a_gpu_compiles_lists_sooner_than_fixed_shapes(gpu):
    assert on_a_gpu(network_of("din", HISTORY), 30_000).compiled
    assert not on_a_gpu(network_of("din", HISTORY), 3000).compiled
    assert not on_a_gpu(network_of("deepfm"), 30_000).compiled


def test_only_steps_that_are_known_to_allow_it_are_replayed(gpu):
    assert on_a_gpu(network_of("deepfm")).graphed and on_a_gpu(network_of("dien", HISTORY)).graphed
    assert not on_a_gpu(network_of("deepfm"), cuda_graph=False).graphed
    assert not on_a_gpu(network_of("dien", HISTORY, width=129)).graphed
    assert not on_a_gpu(network_of(OWN_MODEL)).graphed and on_a_gpu(network_of(OWN_MODEL), cuda_graph=True).graphed
    with pytest.raises(UserError, match="cuda_graph needs a GPU"):
        hardware.tune_network(network_of("deepfm"), TrainConfig(cuda_graph=True, batch_size=1), Ranks(), 1)
