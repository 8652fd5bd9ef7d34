from itertools import chain

import pytest
import torch
from pydantic import ValidationError
from torch.utils.flop_counter import FlopCounterMode

from shardrec.models import catalog
from shardrec.models.errors import UserError
from shardrec.models.inputs import NUMBERS, DenseFeature, IdFeature, Inputs, Schema
from shardrec.models.ops.segments import Segments
from shardrec.models.sequence.dien import draw_negatives
from shardrec.sharding.batch import inputs_of as assemble
from tests.models.sequence import literal
from tests.models.sequence.test_layers import assert_equal_with_gradients, leaf, scrambled

WIDTH = 3


def single(name, table=None):
    return IdFeature(name, table or name, 50)


def past(name, table, history="clicks"):
    return IdFeature(name, table, 50, "mean", history=history)


# Two histories. The first has three aligned lists, of which the ratings have no target.
SCHEMA = Schema(
    (
        *map(single, ("user", "item", "cate")),
        past("hist_rating", "rating"),
        past("hist_item", "item"),
        past("hist_cate", "cate"),
        past("bought", "item", "buys"),
    ),
    (DenseFeature("price"),),
)
HISTORIES = {"clicks": (["hist_item", "hist_cate", "hist_rating"], ["item", "cate"]), "buys": (["bought"], ["item"])}
LENGTHS = {"clicks": [3, 0, 1, 4, 2], "buys": [0, 2, 2, 0, 1]}
VARIANTS = [
    {"name": "din"},
    {"name": "din", "activation": "prelu", "softmax": True, "difference": True, "product": False},
    {"name": "dien", "auxiliary": 0.5},
    {"name": "dien", "evolution": "agru", "attention": "unit"},
    {"name": "dien", "evolution": "aigru", "activation": "prelu"},
]


def build(schema=SCHEMA, **settings):
    torch.manual_seed(0)
    options = catalog.find(settings["name"]).options(**{"width": WIDTH, "hidden": [5, 4]} | settings)
    return scrambled(catalog.build(schema, options)), options


def random_rows(lengths):
    """For each feature and each example, its ids' stored rows."""
    batch = len(lengths["clicks"])
    sizes = {f.name: lengths[f.history] if f.history else [1] * batch for f in SCHEMA.ids}
    return {name: [leaf(n, 4) for n in counts] for name, counts in sizes.items()} | {NUMBERS: list(leaf(batch, 1, 1))}


def inputs_of(model, rows, examples=slice(None)):
    joined = {name: torch.cat(parts[examples]) for name, parts in rows.items()}
    lengths = [list(map(len, rows[lookup.feature][examples])) for lookup in model.lookups]
    return assemble(model.lookups, joined, torch.tensor(lengths, dtype=torch.int32), {NUMBERS: joined[NUMBERS]})


def side_by_side(rows, names):
    return [torch.cat([part[:, :WIDTH] for part in parts], dim=1) for parts in zip(*(rows[name] for name in names))]


@pytest.mark.parametrize("settings", VARIANTS)
@pytest.mark.parametrize("training", [True, False])
def test_models_equal_their_equations(settings, training):
    model, options = build(batch_norm=False, **settings)
    model.train(training)
    rows = random_rows(LENGTHS)
    interests_of = literal.din_interests if options.name == "din" else literal.dien_interests
    parts = [[x[0] for x in side_by_side(rows, ["user", "item", "cate", NUMBERS])]]
    products, attention, auxiliary = [], {}, 0
    torch.manual_seed(1)
    for index, (name, (lists, fields)) in enumerate(HISTORIES.items()):
        histories, targets = side_by_side(rows, lists), [q[0] for q in side_by_side(rows, fields)]
        interests, attention[name], states = interests_of(model, index, histories, targets, options)
        parts.append(interests)
        products += [[u[: len(q)] * q for u, q in zip(interests, targets)]] * options.product
        if states:
            drawn = draw_negatives(Segments.of(torch.tensor(LENGTHS[name]), sum(LENGTHS[name])))
            negatives = torch.cat(histories)[drawn].split(LENGTHS[name])
            auxiliary += options.auxiliary * torch.stack([*map(literal.next_item_loss, states, histories, negatives)])
    slow = literal.mlp(model.mlp, [torch.cat(row) for row in zip(*parts, *products)])

    torch.manual_seed(1)
    output = model.run(inputs_of(model, rows))
    leaves = [*model.parameters(), *(tensor for f in SCHEMA.ids for tensor in rows[f.name])]
    assert_equal_with_gradients(output.value, slow, leaves)
    if training and options.name == "dien":
        assert_equal_with_gradients(output.losses["auxiliary"], auxiliary, leaves)
    else:
        assert not output.losses
    for name in () if training else HISTORIES:
        torch.testing.assert_close(output.details[f"attention_{name}"], torch.stack([*chain(*attention[name])]))
        assert output.details[f"attention_{name}:lengths"].tolist() == LENGTHS[name]


@pytest.mark.parametrize("settings", VARIANTS)
def test_a_score_does_not_depend_on_the_batch(settings):
    model, rows = build(**settings)[0].eval(), random_rows(LENGTHS)
    alone = [model.run(inputs_of(model, rows, slice(i, i + 1))).value for i in range(5)]
    torch.testing.assert_close(torch.cat(alone), model.run(inputs_of(model, rows)).value)


@pytest.mark.parametrize("settings", VARIANTS)
@pytest.mark.parametrize("lengths", [[0, 0, 0], [1, 1, 1], [0, 1, 0], [0], [2], [1000, 0]])
def test_short_and_long_histories_train_in_bf16(settings, lengths):
    model = build(**settings)[0].float()
    rows = {name: [x.float() for x in parts] for name, parts in random_rows(dict.fromkeys(HISTORIES, lengths)).items()}
    inputs = inputs_of(model, rows)
    with torch.autocast("cpu", torch.bfloat16):
        output = model.run(inputs)
    loss = output.value.sum() + sum(loss.sum() for loss in output.losses.values())
    assert output.value.dtype == torch.float32 and loss.isfinite()
    # Every lookup gets a gradient, if only an empty one: the other ranks wait for it.
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, [*inputs.rows.values()]))
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@pytest.mark.parametrize("name", ["din", "dien"])
def test_work_follows_the_items_and_not_the_longest_history(name):
    def products(lengths):
        model = build(name=name)[0]
        with FlopCounterMode(display=False) as counter:
            model.run(inputs_of(model, random_rows({"clicks": lengths, "buys": [0] * 4}))).value.sum().backward()
        return counter.get_total_flops()

    assert products([5, 5, 5, 5]) == products([17, 1, 2, 0]) < products([17, 17, 17, 17]) / 2


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_field_models_pool_the_same_histories(pooling):
    schema = Schema(tuple(IdFeature(f.name, f.table, 50, f.pooling and pooling, history=f.history) for f in SCHEMA.ids))
    model, rows = build(schema, name="dnn")[0], random_rows(LENGTHS)
    reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[pooling]
    slow = [reduce(x[:, :WIDTH], dim=0) if len(x) else x.new_zeros(WIDTH) for x in rows["hist_cate"]]
    fast = model.read(inputs_of(model, rows)).vectors[:, model.names.index("hist_cate")]
    assert_equal_with_gradients(fast, torch.stack(slow), rows["hist_cate"])


def test_a_table_of_its_own_width_is_projected_alike_for_items_and_target():
    ids = IdFeature("item", "item", 50, width=6), IdFeature("hist", "item", 50, "mean", history="h", width=6)
    model = build(Schema(ids), name="din")[0]
    inputs = Inputs(torch.zeros(1, 0).double(), {"item": leaf(1, 8), "hist": leaf(2, 8)}, torch.tensor([[1], [2]]))
    (history,) = model.read(inputs).histories
    assert (history.items.shape, history.target.shape) == ((2, WIDTH), (1, WIDTH))


def test_the_target_is_the_tables_owner_or_the_one_named():
    schema = Schema((single("seed", "item"), single("item"), past("hist", "item")))
    assert build(schema, name="din")[0].layouts[0].targets == ["item"]
    assert build(schema, name="din", targets={"hist": "seed"})[0].layouts[0].targets == ["seed"]


@pytest.mark.parametrize(
    ("ids", "targets", "message"),
    [
        ([single("item")], {}, "needs a history"),
        ([single("item"), past("hist", "hist")], {}, "has no target"),
        ([single("a", "t"), single("b", "t"), past("hist", "t")], {}, "could be any of a, b"),
        ([single("item"), past("hist", "item")], {"hits": "item"}, 'Did you mean "hist"'),
        ([single("item"), single("user"), past("hist", "item")], {"hist": "user"}, "not a field in the table"),
    ],
)
def test_features_that_cannot_be_attended_to_are_refused(ids, targets, message):
    with pytest.raises(UserError, match=message):
        build(Schema(tuple(ids)), name="din", targets=targets)


def test_options_of_an_absent_unit_are_refused():
    with pytest.raises(ValidationError, match="no effect"):
        build(name="dien", attention_hidden=[8])
