"""The GRU's loop over time as one Triton kernel in each direction.

A program takes a few histories of similar length and keeps their states in registers from first item to last. So the
host launches one kernel where it would launch several for each time step, and never needs to know the lengths.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_HISTORIES = 16
"""In each program. It is the fewest rows that a matrix instruction takes."""


def run_gru(inputs: Tensor, attention: Tensor | None, u: Tensor, u_bias: Tensor, lengths: Tensor) -> Tensor:
    """[items, size]: every state, in fp32. `inputs` is W x with its bias, and its dtype is that of the products.

    Items past the last history's are padding. Their states and gradients are zero.
    """
    starts, order = lengths.cumsum(0) - lengths, lengths.argsort(descending=True)
    seats = torch.stack([starts.index_select(0, order), lengths.index_select(0, order)])
    attention = None if attention is None else attention.float().contiguous()
    if torch.is_grad_enabled():
        return _Recurrence.apply(inputs.contiguous(), attention, u, u_bias, seats)
    return _forward(inputs.contiguous(), attention, u, u_bias, seats, False)[0]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, attention: Tensor | None, u: Tensor, u_bias: Tensor, seats: Tensor) -> Tensor:
        states, gates = _forward(inputs, attention, u, u_bias, seats, True)
        ctx.save_for_backward(states, gates, attention, u, seats)
        ctx.dtype = inputs.dtype
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, gates, attention, u, seats = ctx.saved_tensors
        of_inputs, of_recalled, earlier, of_attention = _backward(
            grad.contiguous(), states, gates, attention, u, seats, ctx.dtype
        )
        of_u, of_bias = (of_recalled.T @ earlier).to(u.dtype), of_recalled.sum(dim=0, dtype=u.dtype)
        return of_inputs, None if attention is None else of_attention, of_u, of_bias, None


# As operators of their own, the kernels stay opaque to torch.compile, which traces what is around them.
@torch.library.custom_op("shardrec::gru_forward", mutates_args=())
def _forward(
    inputs: Tensor, attention: Tensor | None, u: Tensor, u_bias: Tensor, seats: Tensor, keep: bool
) -> tuple[Tensor, Tensor]:
    """The states, and with `keep` each item's r, z, U_c h and c. `seats` is each history's start and length."""
    outputs = _forward_outputs(inputs, attention, u, u_bias, seats, keep)
    _launch(_forward_kernel, attention, u, seats, inputs.dtype, inputs, u_bias.contiguous(), *outputs, keep)
    return outputs


@torch.library.custom_op("shardrec::gru_backward", mutates_args=())
def _backward(
    grad: Tensor, states: Tensor, gates: Tensor, attention: Tensor | None, u: Tensor, seats: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of W x and of U h, each item's earlier state h, and the attention's gradient."""
    outputs = _backward_outputs(grad, states, gates, attention, u, seats, dtype)
    _launch(_backward_kernel, attention, u, seats, dtype, grad, states, gates, *outputs)
    return outputs


@_forward.register_fake
def _forward_outputs_of(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _forward_outputs(*arguments)


@_backward.register_fake
def _backward_outputs_of(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _backward_outputs(*arguments)


def _forward_outputs(
    inputs: Tensor, attention: Tensor | None, u: Tensor, u_bias: Tensor, seats: Tensor, keep: bool
) -> tuple[Tensor, Tensor]:
    items, size = inputs.shape[0], u.shape[1]
    return u.new_zeros(items, size), u.new_empty(items if keep else 0, 4 * size)


def _backward_outputs(
    grad: Tensor, states: Tensor, gates: Tensor, attention: Tensor | None, u: Tensor, seats: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    items = states.shape[0]
    of_inputs, of_recalled, earlier = (u.new_zeros(items, u.shape[axis], dtype=dtype) for axis in (0, 0, 1))
    return of_inputs, of_recalled, earlier, u.new_zeros(items)


def _launch(kernel: Any, attention: Tensor | None, u: Tensor, seats: Tensor, dtype: torch.dtype, *rest: Any) -> None:
    size, batch = u.shape[1], seats.shape[1]
    columns = max(16, triton.next_power_of_2(size))
    kernel[(triton.cdiv(batch, _HISTORIES),)](
        attention,
        u.contiguous(),
        seats.contiguous(),
        batch,
        *rest,
        SIZE=size,
        GATES=u.shape[0] // size,
        COLUMNS=columns,
        HISTORIES=_HISTORIES,
        # Plain tf32 keeps all of U in shared memory, of which most GPUs have too little for a wide one.
        PRECISION="tf32x3" if dtype == torch.float32 or columns > 64 else "tf32",
        num_warps=max(2, min(8, columns // 8)),
        num_stages=1,
    )


@triton.jit
def _own_histories(seats: tl.tensor, batch: tl.tensor, HISTORIES: tl.constexpr) -> tuple:
    seat = tl.program_id(0) * HISTORIES + tl.arange(0, HISTORIES)
    return tl.load(seats + seat, seat < batch, 0), tl.load(seats + batch + seat, seat < batch, 0).to(tl.int32)


@triton.jit
def _forward_kernel(
    attention: tl.tensor, u: tl.tensor, seats: tl.tensor, batch: tl.tensor,
    inputs: tl.tensor, u_bias: tl.tensor, states: tl.tensor, gates: tl.tensor,
    KEEP: tl.constexpr, SIZE: tl.constexpr, GATES: tl.constexpr, COLUMNS: tl.constexpr, HISTORIES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    start, length = _own_histories(seats, batch, HISTORIES)
    column = tl.arange(0, COLUMNS)[None, :]
    real = column < SIZE
    transposed = u + column * SIZE + tl.trans(column)
    square = real & tl.trans(real)
    u_r, b_r = tl.load(transposed, square, 0), tl.load(u_bias + column, real, 0)
    u_c = tl.load(transposed + (GATES - 1) * SIZE * SIZE, square, 0)
    b_c = tl.load(u_bias + (GATES - 1) * SIZE + column, real, 0)
    if GATES == 3:
        u_z, b_z = tl.load(transposed + SIZE * SIZE, square, 0), tl.load(u_bias + SIZE + column, real, 0)

    h = tl.zeros((HISTORIES, COLUMNS), tl.float32)
    time, longest = 0, tl.max(length, 0)
    while time < longest:
        item, going = (start + time)[:, None], (time < length)[:, None]
        mask, given = going & real, inputs + item * (GATES * SIZE) + column
        x_r = tl.load(given, mask, 0).to(tl.float32)
        x_c = tl.load(given + (GATES - 1) * SIZE, mask, 0).to(tl.float32)
        z = tl.full((HISTORIES, COLUMNS), 1, tl.float32)
        if GATES == 3:
            x_z = tl.load(given + SIZE, mask, 0).to(tl.float32)
            z = tl.sigmoid(x_z + b_z + tl.dot(h, u_z, input_precision=PRECISION))
        r = tl.sigmoid(x_r + b_r + tl.dot(h, u_r, input_precision=PRECISION))
        recalled = b_c + tl.dot(h, u_c, input_precision=PRECISION)
        c = 2 * tl.sigmoid(2 * (x_c + r * recalled)) - 1
        update = z
        if attention is not None:
            update = z * tl.load(attention + item, going, 0)
        h = tl.where(mask, h + update * (c - h), 0)
        tl.store(states + item * SIZE + column, h, mask)
        if KEEP:
            kept = gates + item * (4 * SIZE) + column
            tl.store(kept, r, mask)
            tl.store(kept + SIZE, z, mask)
            tl.store(kept + 2 * SIZE, recalled, mask)
            tl.store(kept + 3 * SIZE, c, mask)
        time += 1


@triton.jit
def _backward_kernel(
    attention: tl.tensor, u: tl.tensor, seats: tl.tensor, batch: tl.tensor,
    grad: tl.tensor, states: tl.tensor, gates: tl.tensor,
    of_inputs: tl.tensor, of_recalled: tl.tensor, earlier: tl.tensor, of_attention: tl.tensor,
    SIZE: tl.constexpr, GATES: tl.constexpr, COLUMNS: tl.constexpr, HISTORIES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    start, length = _own_histories(seats, batch, HISTORIES)
    column = tl.arange(0, COLUMNS)[None, :]
    real = column < SIZE
    matrix, square = u + tl.trans(column) * SIZE + column, real & tl.trans(real)
    u_r, u_c = tl.load(matrix, square, 0), tl.load(matrix + (GATES - 1) * SIZE * SIZE, square, 0)
    if GATES == 3:
        u_z = tl.load(matrix + SIZE * SIZE, square, 0)

    of_h = tl.zeros((HISTORIES, COLUMNS), tl.float32)
    time = tl.max(length, 0) - 1
    while time >= 0:
        item, going = (start + time)[:, None], (time < length)[:, None]
        mask, kept = going & real, gates + item * (4 * SIZE) + column
        r, z = tl.load(kept, mask, 0), tl.load(kept + SIZE, mask, 0)
        recalled, c = tl.load(kept + 2 * SIZE, mask, 0), tl.load(kept + 3 * SIZE, mask, 0)
        h = tl.load(states + (item - 1) * SIZE + column, mask & (time > 0), 0)
        of_h += tl.load(grad + item * SIZE + column, mask, 0)
        of_z, update = of_h * (c - h), z
        if attention is not None:
            a = tl.load(attention + item, going, 0)
            tl.store(of_attention + item, tl.sum(of_z * z, 1)[:, None], going)
            of_z, update = of_z * a, z * a

        # From here on, the gates' gradients are those of what goes into their sigmoid or tanh.
        of_c = of_h * update * (1 - c * c)
        of_r = of_c * recalled * r * (1 - r)
        place = item * (GATES * SIZE) + column
        tl.store(earlier + item * SIZE + column, h, mask)
        tl.store(of_inputs + place, of_r, mask)
        tl.store(of_recalled + place, of_r, mask)
        tl.store(of_inputs + place + (GATES - 1) * SIZE, of_c, mask)
        tl.store(of_recalled + place + (GATES - 1) * SIZE, of_c * r, mask)
        of_h = of_h * (1 - update) + tl.dot(of_r, u_r, input_precision=PRECISION)
        of_h += tl.dot(of_c * r, u_c, input_precision=PRECISION)
        if GATES == 3:
            of_z = of_z * z * (1 - z)
            tl.store(of_inputs + place + SIZE, of_z, mask)
            tl.store(of_recalled + place + SIZE, of_z, mask)
            of_h += tl.dot(of_z, u_z, input_precision=PRECISION)
        time -= 1
