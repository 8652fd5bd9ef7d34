"""What a user's `forward` returns is never broadcast against the labels or the weights."""

import pytest
import torch

from shardrec.models.errors import UserError
from shardrec.models.inputs import LABEL, WEIGHT, Inputs
from shardrec.models.model import Model, Output
from shardrec.models.network import Network
from shardrec.models.objectives import Binary, SquaredError


class Giving(Model):
    lookups = []

    def __init__(self, give):
        super().__init__()
        self.give = give

    def forward(self, inputs):
        return self.give(inputs.pooled[:, 0])


def run(give, objective=None, training=True, batch=3):
    x = torch.arange(1.0, batch + 1)
    inputs = Inputs(x[:, None], {}, torch.zeros(0, batch), {LABEL: x % 2, WEIGHT: x})
    return Network(Giving(give), objective or Binary()).train(training)(inputs, torch.zeros(0))[1]


@pytest.mark.parametrize(
    ("shaped", "expected"),
    [(lambda x: x, 14 / 6), (lambda x: x[:, None], 14 / 6), (lambda x: x.mean(), 2), (lambda x: 0, 0)],
)
def test_an_auxiliary_loss_is_a_weighted_mean_over_the_examples(shaped, expected):
    loss = run(lambda x: Output(x, losses={"extra": shaped(x)})).losses["extra"]
    assert (loss.total.item(), loss.weight.item()) == pytest.approx((expected, 1))


@pytest.mark.parametrize("objective", [Binary(), SquaredError()])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("give", "message"),
    [
        (lambda x: x[:, None], r"Giving.forward: the shape of the logits is \[3, 1\], and must be \[3\]"),
        (lambda x: x.sum(), r"the logits is \[\]"),
        (lambda x: x[:1], r"the logits is \[1\]"),
        (lambda x: Output(x, heads={"h": x[:, None]}), r'the head "h" is \[3, 1\]'),
        (lambda x: Output(x, losses={"extra": x * x[:, None]}), r'the loss "extra" is \[3, 3\]'),
        (lambda x: Output(x, losses={"extra": x[None]}), r'the loss "extra" is \[1, 3\]'),
        (lambda x: Output(x, losses={"loss": x}), 'two losses are named "loss"'),
        (lambda x: Output(x, losses={"h": x}, heads={"h": x}), 'two losses are named "h"'),
        (lambda x: (x, x), "gave a tuple"),
    ],
)
def test_any_other_output_is_refused(give, message, training, objective):
    with pytest.raises(UserError, match=message):
        run(give, objective, training)


def test_a_batch_of_one_may_be_squeezed_away():
    assert run(lambda x: x.squeeze(), training=False, batch=1).predictions.tolist() == [1]
