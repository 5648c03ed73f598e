"""Adam over many tensors in one launch. PyTorch's kernel gives a program 65,536 elements, which idles most SMs."""

import itertools
import math
from typing import Any

import triton
import triton.language as tl

from fastsess.ops.adam import BETAS, EPSILON, AdamTensors

from .launch import cdiv, scale_block_for_interpreter

_BLOCK = scale_block_for_interpreter(1024)
_BETA1, _BETA2, _EPSILON = map(tl.constexpr, (*BETAS, EPSILON))
_LOG_BETA1, _LOG_BETA2 = (tl.constexpr(math.log(beta)) for beta in BETAS)


@triton.jit
def _select(options: tl.tuple, first_programs: tl.tuple) -> tl.tensor:
    """The entry of the tensor that this program works on."""
    selected = options[0]
    for index in tl.static_range(1, len(options)):
        selected = tl.where(tl.program_id(0) >= first_programs[index], options[index], selected)
    return selected


@triton.jit
def _get_bias_correction(exponent: tl.tensor) -> tl.tensor:
    """1 − exp(exponent), by its series where the subtraction would cancel."""
    series = -exponent * (1 + exponent * (1 / 2 + exponent * (1 / 6 + exponent * (1 / 24 + exponent / 120))))
    return tl.where(exponent > -0.125, series, 1 - tl.exp(exponent))


@triton.jit
def _update(
    tensors: AdamTensors,
    sizes: tl.tuple,
    first_programs: tl.tuple,
    learning_rate: tl.tensor,
    weight_decay: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    indices = (tl.program_id(0) - _select(first_programs, first_programs)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid = indices < _select(sizes, first_programs)
    weights = _select(tensors.weights, first_programs) + indices
    means = _select(tensors.means, first_programs) + indices
    squares = _select(tensors.squares, first_programs) + indices
    step, weight = tl.load(_select(tensors.steps, first_programs)), tl.load(weights, valid, other=0.0)
    grad = tl.load(_select(tensors.grads, first_programs) + indices, valid, other=0.0) + weight_decay * weight
    mean = _BETA1 * tl.load(means, valid, other=0.0) + (1 - _BETA1) * grad
    square = _BETA2 * tl.load(squares, valid, other=0.0) + (1 - _BETA2) * grad * grad
    denominator = tl.sqrt_rn(square) / tl.sqrt_rn(_get_bias_correction(step * _LOG_BETA2)) + _EPSILON
    step_size = tl.load(learning_rate) / _get_bias_correction(step * _LOG_BETA1)
    tl.store(weights, weight - step_size * mean / denominator, valid)
    tl.store(means, mean, valid)
    tl.store(squares, square, valid)


def update_adam(*arguments: Any) -> None:
    tensors = AdamTensors.unflatten(arguments[:-2])
    sizes = tuple(weights.numel() for weights in tensors.weights)
    *first_programs, program_count = itertools.accumulate((cdiv(size, _BLOCK) for size in sizes), initial=0)
    _update[(program_count,)](tensors, sizes, tuple(first_programs), *arguments[-2:], _BLOCK)
