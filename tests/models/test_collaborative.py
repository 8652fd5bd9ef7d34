"""mf, the NCF models and gbdt_lr against literal loops over their equations."""

import pytest
import torch

from shardrec.models import catalog
from shardrec.models.errors import UserError
from shardrec.models.inputs import IdFeature, Inputs, Schema
from shardrec.trainer.config.schema import Config

USERS, ITEMS, BATCH, K, DEEP, HIDDEN = 7, 9, 5, 3, 2, [6, 4]
SCHEMA = Schema(
    (IdFeature("item", "item", ITEMS), IdFeature("hour", "hour", 4), IdFeature("user", "user", USERS)),
)
OPTIONS = {
    "mf": {"width": K},
    "gmf": {"width": K},
    "ncf_mlp": {"width": K, "hidden": HIDDEN},
    "neumf": {"width": K, "mlp_width": DEEP, "hidden": HIDDEN},
}


def build(name, schema=SCHEMA, **options):
    torch.manual_seed(0)
    model = catalog.build(schema, Config(model={"name": name, **OPTIONS.get(name, {}), **options}).model).double()
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def random_rows(model):
    return {
        lookup.feature: torch.randn(BATCH, lookup.table.stored_width, dtype=torch.double, requires_grad=True)
        for lookup in model.lookups
    }


def logits(model, rows):
    return model.run(Inputs(torch.cat([rows[lookup.feature] for lookup in model.lookups], dim=1))).value


def hidden_units(mlp, x):
    for layer in mlp.tower:
        x = torch.stack([torch.relu(w @ x + b) for w, b in zip(layer[0].weight, layer[0].bias)])
    return x


def mf(model, p, q):
    return model.bias[0] + p[K] + q[K] + sum(p[k] * q[k] for k in range(K))


def gmf(model, p, q):
    return model.b[0] + sum(model.h[k] * p[k] * q[k] for k in range(K))


def ncf_mlp(model, p, q):
    return model.mlp.head.weight[0] @ hidden_units(model.mlp, torch.cat([p[:K], q[:K]])) + model.mlp.head.bias[0]


def neumf(model, p, q):
    deep = hidden_units(model.mlp, torch.cat([p[K : K + DEEP], q[K : K + DEEP]]))
    h = torch.cat([model.h, model.mlp.head.weight[0]])
    return h @ torch.cat([p[:K] * q[:K], deep]) + model.mlp.head.bias[0]


def assert_same_with_gradients(found, wanted, leaves):
    torch.testing.assert_close(found, wanted)
    direction = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(z @ direction, leaves) for z in (found, wanted)))


@pytest.mark.parametrize("equation", [mf, gmf, ncf_mlp, neumf])
def test_equals_its_equation(equation):
    model = build(equation.__name__)
    rows = random_rows(model)
    literal = torch.stack([equation(model, p, q) for p, q in zip(rows["user"], rows["item"])])
    assert_same_with_gradients(logits(model, rows), literal, [*rows.values(), *model.parameters()])


def test_side_features_are_added_to_their_side():
    model = build("gmf", user=["user", "hour"])
    rows = random_rows(model)
    literal = torch.stack([gmf(model, p, q) for p, q in zip(rows["user"] + rows["hour"], rows["item"])])
    assert_same_with_gradients(logits(model, rows), literal, list(rows.values()))


def layers(inputs):
    return (inputs + 1) * 6 + (6 + 1) * 4 + 4 + 1


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("mf", 1 + (USERS + ITEMS) * (K + 1)),
        ("gmf", (USERS + ITEMS) * K + K + 1),
        ("ncf_mlp", (USERS + ITEMS) * K + layers(2 * K)),
        ("neumf", (USERS + ITEMS) * (K + DEEP) + K + layers(2 * DEEP)),
    ],
)
def test_parameter_count(name, count):
    model = build(name)
    assert sum(t.rows * t.width for t in model.tables) + sum(p.numel() for p in model.parameters()) == count


def test_joined_stages_give_the_mean_of_their_logits():
    product, deep, joined = build("gmf"), build("ncf_mlp", width=DEEP), build("neumf")
    joined.load_state_dict(joined.join_stages(product.state_dict(), deep.state_dict()))
    rows = random_rows(joined)
    halves = [{name: row[:, start : start + 4] for name, row in rows.items()} for start in (0, K)]
    torch.testing.assert_close(logits(joined, rows), (logits(product, halves[0]) + logits(deep, halves[1])) / 2)


def test_gbdt_lr_sums_one_weight_for_each_tree():
    trees, leaves = 4, 3
    features = (*SCHEMA.ids, IdFeature("leaves", "leaves", trees * leaves, "sum"))
    model = build("gbdt_lr", Schema(features))
    assert sum(t.rows * t.width for t in model.tables) + sum(p.numel() for p in model.parameters()) == 1 + 12
    table = torch.randn(trees, leaves, 4, dtype=torch.double, requires_grad=True)
    reached = torch.randint(leaves, (BATCH, trees))
    pooled = table[torch.arange(trees), reached].sum(dim=1)[:, :1]
    found = model.run(Inputs(pooled, {}, torch.full((1, BATCH), trees))).value
    literal = torch.stack([model.bias[0] + sum(table[t, row[t], 0] for t in range(trees)) for row in reached])
    assert_same_with_gradients(found, literal, [table, model.bias])


def test_a_missing_side_is_named():
    with pytest.raises(UserError, match=r'model\.item: there is no feature of ids "itme". Did you mean "item"'):
        build("mf", item="itme")
