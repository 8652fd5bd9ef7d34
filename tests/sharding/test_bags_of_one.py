import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen

from shardrec.sharding.sharded.bags_of_one import BagsOfOne


@pytest.mark.parametrize("optimizer", ["EXACT_ROWWISE_ADAGRAD", "EXACT_ADAGRAD", "EXACT_SGD"])
@pytest.mark.parametrize(
    ("tables", "longest", "as_bags"),
    [
        ([0, 0, 1, 1], [1, 9, 1, 9], True),
        ([0, 1, 1, 1, 2], [0, 9, 0, 2, 1], True),
        ([0], [3], True),
        ([0, 1], [0, 0], False),
        (list(range(12)), [50] + [0] * 11, False),
    ],
)
def test_rows_and_updates_are_those_of_the_unpooled_kernel(optimizer, tables, longest, as_bags):
    def train(hooked):
        torch.manual_seed(0)
        kernel = SplitTableBatchedEmbeddingBagsCodegen(
            [(11, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)] * (tables[-1] + 1),
            tables,
            optimizer=EmbOptimType[optimizer],
            pooling_mode=PoolingMode.NONE,
            learning_rate=0.1,
        )
        if hooked:
            BagsOfOne.attach(kernel)
        modes, outputs = [], []
        kernel.register_forward_pre_hook(lambda kernel, _: modes.append(kernel.pooling_mode))
        for _ in range(3):
            lengths = torch.cat([torch.zeros(1).long(), *(torch.randint(most + 1, (5,)) for most in longest)])
            outputs.append(kernel(indices=torch.randint(11, (int(lengths.sum()),)), offsets=lengths.cumsum(0)))
            outputs[-1].backward(torch.randn_like(outputs[-1]))
        assert (PoolingMode.SUM in modes) == (hooked and as_bags)
        return outputs, kernel.split_embedding_weights(), kernel.split_optimizer_states()

    torch.testing.assert_close(train(True), train(False))
