"""Attention among a few dozen vectors."""

from torch import Tensor


def attention_weights(queries: Tensor, keys: Tensor) -> Tensor:
    """[batch, queries, width] and [batch, keys, width] -> [batch, queries, keys].

    On a CPU, torch's fused attention is built for long sequences, and a softmax along a few dozen values cannot fill
    the vector registers. So there it runs across the batch.
    """
    if queries.is_cpu:
        return (keys @ queries.mT).transpose(0, 1).contiguous().softmax(dim=0).transpose(0, 1).contiguous().mT
    return (queries @ keys.mT).softmax(dim=2)
