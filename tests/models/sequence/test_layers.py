from itertools import chain

import pytest
import torch

from shardrec.models.ops.segments import Segments
from shardrec.models.sequence.activations import Dice, PReLU
from shardrec.models.sequence.attention import ActivationUnit, Bilinear
from shardrec.models.sequence.catalog import DINOptions
from shardrec.models.sequence.dien import draw_negatives, next_item_loss
from shardrec.models.sequence.histories import History
from shardrec.models.sequence.recurrence import GRU
from tests.models.sequence import literal

SHAPES = [[3, 0, 1, 5, 2, 5, 0], [1, 1, 1], [0, 4], [4], [1], [0, 0]]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def scrambled(module):
    """No weight is left at a zero or a one that could hide a fault."""
    for name, tensor in module.double().state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor) + 0.5 if name.endswith("var") else 0.5 * torch.randn_like(tensor))
    return module


def segments_of(lengths):
    return Segments.of(torch.tensor(lengths, dtype=torch.int32), sum(lengths))


def stack(rows, like):
    return torch.stack(rows) if rows else torch.zeros_like(like)


def assert_equal_with_gradients(fast, slow, leaves):
    torch.testing.assert_close(fast, slow)
    direction = torch.randn_like(fast)
    anchor = 0 * sum(tensor.sum() for tensor in leaves)
    ours, theirs = (
        torch.autograd.grad((y * direction).sum() + anchor, leaves, retain_graph=True) for y in (fast, slow)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", [Dice, PReLU])
@pytest.mark.parametrize("rows", [0, 1, 2, 9])
@pytest.mark.parametrize("training", [True, False])
def test_activations(kind, rows, training):
    module, x = scrambled(kind(4)).train(training), leaf(rows, 4)
    slow = literal.activate(module, list(x), training)
    assert_equal_with_gradients(module(x), stack(slow, x), [x, module.alpha])


def test_dice_forgets_its_starting_statistics_at_once():
    dice, x = Dice(3), 1e-3 * torch.randn(4000, 3) + 0.01
    trained = dice(x)
    torch.testing.assert_close(dice.eval()(x), trained, atol=1e-5, rtol=0)


def test_dice_follows_a_drift():
    dice = Dice(2)
    for centre in [0.0] * 50 + [5.0] * 50:
        dice(centre + 2 * torch.randn(500, 2))
    torch.testing.assert_close(dice.mean, torch.full((2,), 5.0), atol=0.15, rtol=0)
    torch.testing.assert_close(dice.var, torch.full((2,), 4.0), atol=0.3, rtol=0)


@pytest.mark.parametrize("lengths", SHAPES)
def test_softmax_and_weighted_sum(lengths):
    segments, values, scores = segments_of(lengths), leaf(sum(lengths), 3), leaf(sum(lengths))
    pairs = zip(scores.split(lengths), values.split(lengths))
    slow = [sum((a * e for a, e in zip(literal.softmax(s), v)), values.new_zeros(3)) for s, v in pairs]
    assert_equal_with_gradients(segments.sum(values, segments.softmax(scores)), torch.stack(slow), [values, scores])


def test_softmax_takes_scores_of_any_size():
    weights = segments_of([2, 2]).softmax(torch.tensor([1e4, 1e4, -1e4, -2e4]))
    assert weights.tolist() == [0.5, 0.5, 1, 0]


@pytest.mark.parametrize("lengths", SHAPES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [None, {}, {"activation": "prelu", "difference": True}, {"attention_hidden": [5, 3], "difference": True}],
)
def test_attention(lengths, training, options):
    module = Bilinear(6, 4) if options is None else ActivationUnit(6, 4, DINOptions(**options))
    module, items, targets = scrambled(module).train(training), leaf(sum(lengths), 6), leaf(len(lengths), 4)
    slow = literal.scores(module, items.split(lengths), targets, bool(options))
    fast = module(items, targets, segments_of(lengths))
    assert_equal_with_gradients(fast, stack([*chain(*slow)], fast), [items, targets, *module.parameters()])


def test_a_lone_example_reaches_no_statistic():
    unit = ActivationUnit(4, 4, DINOptions())
    unit(torch.randn(9, 4), torch.randn(1, 4), segments_of([9]))
    assert unit.activations[0].batches == 0
    assert not unit.activations[0].mean.any()


@pytest.mark.parametrize("lengths", [*SHAPES, [33, 70, 32, 2]])
@pytest.mark.parametrize("gate", ["gru", "augru", "agru"])
@pytest.mark.parametrize("last", [True, False])
def test_gru(lengths, gate, last):
    module, x, attention = scrambled(GRU(3, gate, last)), leaf(sum(lengths), 3), leaf(sum(lengths))
    states = [literal.gru(module, *pair) for pair in zip(x.split(lengths), attention.split(lengths))]
    slow = [row[-1] for row in states] if last else [state for row in states for state in row[1:]]
    fast = module(x, torch.tensor(lengths), None if gate == "gru" else attention)
    assert_equal_with_gradients(fast, stack(slow, fast), [x, attention, *module.parameters()])


@pytest.mark.parametrize("gate", ["augru", "agru"])
def test_no_attention_leaves_the_state_as_it_is(gate):
    attention = torch.tensor([0.7, 0.0, 0.0, 0.3], dtype=torch.float64)
    states = scrambled(GRU(3, gate))(leaf(4, 3), torch.tensor([4]), attention)
    assert states[0].all() and torch.equal(states[0], states[2]) and not torch.equal(states[2], states[3])


@pytest.mark.parametrize("lengths", SHAPES)
def test_next_item_loss(lengths):
    segments, states, items = segments_of(lengths), leaf(sum(lengths), 3), leaf(sum(lengths), 3)
    drawn = draw_negatives(segments)
    slow = map(literal.next_item_loss, *(values.split(lengths) for values in (states, items, items[drawn])))
    fast = next_item_loss(states, History(items, None, segments), drawn)
    assert_equal_with_gradients(fast, torch.stack(list(slow)), [states, items])


def test_the_next_item_is_not_its_own_negative():
    items, states, segments = torch.randn(1, 32).repeat(40, 1), torch.randn(40, 32) / 8, segments_of([20, 20])
    loss = next_item_loss(states, History(items, None, segments), draw_negatives(segments))
    torch.testing.assert_close(loss, -torch.sigmoid(states @ items[0]).log().view(2, 20)[:, :-1].mean(dim=1))


def test_negatives_come_evenly_from_the_other_histories():
    segments = segments_of([2, 0, 3, 1])
    drawn = torch.stack([draw_negatives(segments) for _ in range(1000)])
    for item, owner in enumerate(segments.owner):
        others = (segments.owner != owner).float()
        shares = torch.bincount(drawn[:, item], minlength=6) / 1000
        assert not shares[others == 0].any()
        torch.testing.assert_close(shares, others / others.sum(), atol=0.06, rtol=0)
