import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardrec.models.inputs import Schema
from shardrec.models.model import Output
from shardrec.models.ops.segments import Segments
from shardrec.models.sequence.attention import ActivationUnit, Bilinear
from shardrec.models.sequence.catalog import DIENOptions
from shardrec.models.sequence.histories import Behaviour, History, HistoryModel, Layout
from shardrec.models.sequence.recurrence import GRU


class DIEN(HistoryModel):
    """Deep Interest Evolution Network (Zhou et al., 2019)."""

    def __init__(self, schema: Schema, options: DIENOptions) -> None:
        super().__init__(schema, options)
        self.auxiliary = options.auxiliary
        self.evolutions = nn.ModuleList(Evolution(layout, options) for layout in self.layouts)

    def forward(self, x: Behaviour) -> Output:
        states, weights, interests = zip(*(evolve(history) for evolve, history in zip(self.evolutions, x.histories)))
        output = self.conclude(x, list(interests), list(weights))
        if self.training and self.auxiliary:
            losses = [next_item_loss(h, past, draw_negatives(past.segments)) for h, past in zip(states, x.histories)]
            output.losses["auxiliary"] = self.auxiliary * torch.stack(losses).sum(dim=0)
        return output


class Evolution(nn.Module):
    """One GRU extracts a state h_t from each item. A second evolves the states that matter to the target."""

    def __init__(self, layout: Layout, options: DIENOptions) -> None:
        super().__init__()
        sizes = layout.size, layout.target_size
        self.extractor = GRU(layout.size)
        self.attention = Bilinear(*sizes) if options.attention == "bilinear" else ActivationUnit(*sizes, options)
        self.evolver = GRU(layout.size, "gru" if options.evolution == "aigru" else options.evolution, last=True)

    def forward(self, history: History) -> tuple[Tensor, Tensor, Tensor]:
        """The states [items, size], their attention [items], and the final interest [batch, size]."""
        segments = history.segments
        states = self.extractor(history.items, segments.lengths)
        weights = segments.softmax(self.attention(states, history.target, segments))
        if self.evolver.gate == "gru":
            return states, weights, self.evolver(states * weights[:, None], segments.lengths)
        return states, weights, self.evolver(states, segments.lengths, weights)


def draw_negatives(segments: Segments) -> Tensor:
    """[items]: for each item, a random item of the batch's other histories, or itself if they are all empty.

    A whole item is drawn, so its side features are its own, and it has been looked up already.
    """
    owner, items = segments.owner, segments.lengths.sum()
    others = (items - segments.lengths).index_select(0, owner)
    ends = (segments.starts + segments.lengths).index_select(0, owner)
    drawn = ends + torch.randint_like(owner, 1 << 62) % others.clamp(min=1)
    return torch.where(others > 0, drawn % items.clamp(min=1), torch.arange(owner.shape[0], device=owner.device))


def next_item_loss(states: Tensor, history: History, negatives: Tensor) -> Tensor:
    """[batch]: -mean[log s(h_t.e_{t+1}) + log(1 - s(h_t.neg_{t+1}))] over a history's next steps; zero without any."""
    items, segments = history.items, history.segments
    states, following, drawn = states[:-1], items[1:], F.embedding(negatives[1:], items)
    positive, negative = (states * following).sum(dim=1), (states * drawn).sum(dim=1)
    # The true next item is no negative. It is told by its score, which is the same to the bit.
    each = F.softplus(-positive) + F.softplus(negative) * (negative != positive)
    each = each * (segments.owner[:-1] == segments.owner[1:])
    if segments.real is not None:
        each = each * segments.real[1:]
    totals = each.new_zeros(segments.lengths.shape[0]).scatter_add(0, segments.owner[1:], each)
    return totals / (segments.lengths - 1).clamp(min=1)
