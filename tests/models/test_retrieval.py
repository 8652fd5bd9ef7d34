"""Each retrieval model and loss against a literal loop, in values and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

from shardrec.models import catalog
from shardrec.models.inputs import NUMBERS, DenseFeature, IdFeature, Inputs, Schema, lengths_key
from shardrec.models.retrieval import objectives, pinsage
from shardrec.models.retrieval.sides import WARM
from shardrec.models.retrieval.youtube_dnn import AGE

WIDTH = 6
ITEM = IdFeature("item", "item", 20)
SIDES = (IdFeature("brand", "brand", 5), IdFeature("tags", "tags", 7, pooling="mean"))


@pytest.fixture(autouse=True)
def doubles():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def build(name, schema, **options):
    return catalog.build(schema, catalog.find(name).options(name=name, width=WIDTH, **options))


def looked_up(model, counts):
    widths = {lookup.feature: lookup.table.stored_width for lookup in model.lookups}
    return {name: torch.randn(count, widths[name], requires_grad=True) for name, count in counts.items()}


def assert_same(ours, literal, leaves):
    torch.testing.assert_close(ours, literal)
    leaves, mixture = list(leaves), torch.randn_like(ours)
    gradients = (torch.autograd.grad(value, leaves, mixture, retain_graph=True) for value in (ours, literal))
    torch.testing.assert_close(*gradients)


def unit(vector):
    return vector / vector.norm()


def test_sampled_softmax_corrects_the_negatives_and_masks_accidental_hits():
    labels, negatives, expected = [4, 9, 5], [9, 3, 9, 4], [0.5, 0.1, 0.5, 2.0]
    logits = torch.randn(3, 5, requires_grad=True)
    dense = {
        objectives.CANDIDATES: torch.tensor(labels + negatives),
        objectives.LOG_EXPECTED: torch.tensor(expected).log(),
    }
    literal = []
    for row, label in zip(logits, labels):
        others = sum(
            (logit - math.log(q)).exp() for logit, item, q in zip(row[1:], negatives, expected) if item != label
        )
        literal.append(-(row[0].exp() / (row[0].exp() + others)).log())
    assert_same(objectives.SampledSoftmax().loss(logits, dense), torch.stack(literal), [logits])


def test_sampled_softmax_tends_to_the_full_softmax():
    logits, chances, count = torch.randn(8), torch.arange(1.0, 9) ** 2 / 204, 200_000
    negatives = torch.multinomial(chances, count, replacement=True)
    dense = {
        objectives.CANDIDATES: torch.cat([torch.tensor([6]), negatives]),
        objectives.LOG_EXPECTED: (count * chances[negatives]).log(),
    }
    sampled = objectives.SampledSoftmax().loss(logits[dense[objectives.CANDIDATES]][None], dense)
    assert sampled.item() == pytest.approx(-logits.log_softmax(0)[6].item(), abs=0.02)


def test_negative_sampling():
    scores, pairs = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 3, 4).round()
    literal = [
        sum(-abs(w) * torch.sigmoid(s if w > 0 else -s).log() for s, w in zip(block.flatten(), weights.flatten())) / 3
        for block, weights in zip(scores, pairs)
    ]
    assert_same(objectives.NegativeSampling().loss(scores, {objectives.PAIRS: pairs}), torch.stack(literal), [scores])


def test_max_margin():
    scores = torch.randn(3, 5, requires_grad=True)
    counted = torch.tensor([[True, False, True, True], [True] * 4, [False] * 4])
    literal = [
        sum((F.relu(negative - row[0] + 0.7) for negative in row[1:][used]), 0 * row[0]) / max(1, used.sum())
        for row, used in zip(scores, counted)
    ]
    assert_same(objectives.MaxMargin(0.7).loss(scores, {objectives.COUNTED: counted}), torch.stack(literal), [scores])


def test_youtube_dnn():
    schema = Schema((ITEM, IdFeature("watched", "item", 20, "mean", history="history")), (DenseFeature("hour"),))
    model = build("youtube_dnn", schema, hidden=[5], batch_norm=False, dropout=0, temperature=0.2, time="time")
    rows, hours, ages = looked_up(model, {"watched": 5, "item": 3 + 4}), torch.randn(3, 1), torch.rand(3)
    inputs = Inputs(torch.zeros(3, 0), rows, torch.tensor([[2, 0, 3], [3, 2, 2]]), {NUMBERS: hours, AGE: ages})
    watched, items = rows["watched"][:, :WIDTH], rows["item"][:, :WIDTH]

    def query(example, age):
        mean = [watched[:2].mean(0), torch.zeros(WIDTH), watched[2:].mean(0)][example]
        x = torch.cat([mean, hours[example], torch.tensor([age, age**2, age**0.5])])
        return unit(model.head(F.relu(model.tower[0][0](x))))

    literal = [query(i, float(ages[i])) @ unit(items[j]) / 0.2 for i in range(3) for j in (i, 3, 4, 5, 6)]
    assert_same(model.run(inputs).value, torch.stack(literal).view(3, 5), [*rows.values(), *model.parameters()])
    del inputs.dense[AGE]
    torch.testing.assert_close(model.eval().run(inputs).value, torch.stack([query(i, 0.0) for i in range(3)]))


@pytest.mark.parametrize("name", ["item2vec", "deepwalk", "airbnb"])
def test_skip_gram_scores_every_centre_against_its_block(name):
    model, own = build(name, Schema((ITEM,))), 2 * (name == "airbnb")
    rows = looked_up(model, {"item": 2 * 3, "item:context": 2 * 4} | ({"item:own": 6 * own} if own else {}))
    literal = []
    for token, centre in enumerate(rows["item"]):
        contexts = [*rows["item:context"][token // 3 * 4 :][:4], *rows.get("item:own", [])[token * own :][:own]]
        literal += [centre[:WIDTH] @ context[:WIDTH] for context in contexts]
    assert_same(model.run(Inputs(torch.zeros(2, 0), rows)).value, torch.stack(literal).view(2, 3, -1), rows.values())


def side_vectors(model, rows, dense, node):
    tags = rows["tags"].split(dense[lengths_key("tags")].tolist())[node][:, :WIDTH]
    return [rows["brand"][node, :WIDTH], tags.sum(0) / max(1, len(tags)), model.sides.projection(dense[NUMBERS][node])]


def test_eges_weighs_its_sides_and_a_cold_item_is_their_mean():
    model = build("eges", Schema((ITEM, *SIDES), (DenseFeature("image", 3),)))
    rows = looked_up(model, {"item": 3, "item:context": 2, "brand": 3, "tags": 4})
    dense = {lengths_key("tags"): torch.tensor([3, 0, 1]), NUMBERS: torch.randn(3, 3)}
    centres = []
    for node, row in enumerate(rows["item"]):
        parts, weights = [row[:WIDTH], *side_vectors(model, rows, dense, node)], row[WIDTH : WIDTH + 4].exp()
        centres.append(sum(weight * part for weight, part in zip(weights, parts)) / weights.sum())
    literal = torch.stack([centre @ context[:WIDTH] for centre in centres for context in rows["item:context"]])
    ours = model.run(Inputs(torch.zeros(1, 0), rows, dense=dense)).value
    assert_same(ours.flatten(), literal, [*rows.values(), *model.parameters()])

    rows["item"].data[2, WIDTH:] = 0
    dense[WARM] = torch.tensor([True, True, False])
    served = model.eval().run(Inputs(torch.zeros(3, 0), rows, torch.ones(4, 3, dtype=torch.long), dense)).value
    torch.testing.assert_close(
        served, torch.stack([*map(unit, centres[:2]), unit(sum(side_vectors(model, rows, dense, 2)))])
    )


def test_pinsage():
    model = build("pinsage", Schema((ITEM, *SIDES), (DenseFeature("image", 3),)))
    rows = looked_up(model, {"item": 6, "brand": 6, "tags": 7})
    dense = {
        lengths_key("tags"): torch.tensor([3, 0, 1, 1, 1, 1]),
        NUMBERS: torch.randn(6, 3),
        WARM: torch.tensor([True, False, True, True, True, True]),
        pinsage.QUERIES: torch.tensor([0, 2]),
        pinsage.OWN: torch.tensor([[1, 2], [0, 1]]),
        pinsage.SHARED: torch.tensor([2, 1]),
    }
    for layer, (nodes, among) in enumerate([(4, 6), (3, 4)]):
        dense |= dict(zip(pinsage.layer_keys(layer), (torch.randint(among, (nodes, 2)), torch.rand(nodes, 2))))

    def h(node, depth):
        if not depth:
            return rows["item"][node, :WIDTH] * dense[WARM][node] + sum(side_vectors(model, rows, dense, node))
        layer = model.convolutions[depth - 1]
        neighbours, weights = (dense[key][node] for key in pinsage.layer_keys(depth - 1))
        n = sum(w * F.relu(layer.message(h(v, depth - 1))) for v, w in zip(neighbours, weights))
        return unit(F.relu(layer.update(torch.cat([h(node, depth - 1), n]))))

    z = [unit(model.head(h(node, 2))) for node in range(3)]
    literal = torch.stack([z[0] @ z[j] for j in (1, 2, 2, 1)] + [z[2] @ z[j] for j in (0, 1, 2, 1)])
    ours = model.run(Inputs(torch.zeros(2, 0), rows, dense=dense)).value
    assert_same(ours.flatten(), literal, [*rows.values(), *model.parameters()])
