"""A pytest plugin that gives Triton's interpreter an H100's rounding, and bfloat16:

    pytest -p tests.ops.gpu_rounding tests/ops -k triton

A tensor core aligns the products of one instruction and the accumulator to their largest exponent, keeps 25 fraction
bits of each, and truncates the sum. `exp` is 2^(x log2 e), and division multiplies by a rounded reciprocal.
"""

import os

os.environ |= {"TRITON_INTERPRET": "1", "FASTSESS_TEST_HALVES": "1"}

import numpy as np
import torch
import triton.language as tl
from fastsess.kernels import tiles
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests.ops import backends

_FRACTION_BITS = 25


def _keep_leading_bits(x, dropped_bits, increment=0):
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
    return np.where(np.isnan(x), x, ((bits + increment) >> dropped_bits << dropped_bits).view(np.float32))


def _round_to_bfloat16(x):
    return _keep_leading_bits(x, 16, 0x7FFF + (np.ascontiguousarray(x).view(np.uint32) >> 16 & 1))


def _to_float32(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _truncate(x, exponent):
    return np.ldexp(np.trunc(np.ldexp(x, -exponent)), exponent)


def _multiply_accumulate(a, b, total, depth):
    """total + a @ b, by instructions that each sum `depth` products."""
    a, b = np.moveaxis(a, -1, 0)[..., None].astype(np.float64), np.moveaxis(b, -2, 0)[..., None, :]
    for first in range(0, len(a), depth):
        if (products := a[first : first + depth] * b[first : first + depth]).any():
            terms = np.concatenate([products, total[None]])
            total = _truncate(terms, np.frexp(np.abs(terms).max(0))[1] - 1 - _FRACTION_BITS).sum(0)
            total = _truncate(total, np.frexp(total)[1] - 24).astype(np.float32)
    return total


def _multiply_tf32(a, b, total):
    return _multiply_accumulate(_keep_leading_bits(a, 13), _keep_leading_bits(b, 13), total, depth=8)


def _multiply_tf32x3(a, b):
    """Triton's decomposition: the two small terms first, without their NaNs, then the leading one."""
    a_high, b_high = (_keep_leading_bits(x, 13, increment=0x1000) for x in (a, b))
    zeros = np.zeros((*a.shape[:-1], b.shape[-1]), np.float32)
    correction = _multiply_tf32(a_high, b - b_high, _multiply_tf32(a - a_high, b_high, zeros))
    return _multiply_tf32(a_high, b_high, np.where(np.isnan(correction), 0, correction))


def _create_dot(_builder, a, b, accumulator, input_precision, _max_imprecise):
    precision = input_precision.name.lower() if a.dtype.scalar == tl.float32 else "half"
    a, b, total = _to_float32(a), _to_float32(b), accumulator.data
    if precision == "half":
        total = _multiply_accumulate(a, b, total, depth=16)
    elif precision == "tf32":
        total = _multiply_tf32(a, b, total)
    elif precision == "tf32x3":
        total = total + _multiply_tf32x3(a, b)
    else:
        for index in range(a.shape[-1]):  # one fused multiply-add after another
            total = (total + a[..., index, None].astype(np.float64) * b[..., None, index, :]).astype(np.float32)
    return TensorHandle(total, tl.float32)


def _cast(builder, source, destination_type, _rounding_mode=None, cast=InterpreterBuilder.cast_impl):
    """The interpreter truncates to bfloat16, where a GPU rounds to nearest."""
    if destination_type.scalar == tl.bfloat16:
        rounded = _round_to_bfloat16(_to_float32(source))
        return TensorHandle((rounded.view(np.uint32) >> 16).astype(np.uint16), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_to_float32(source), tl.float32)
    return cast(builder, source, destination_type)


def _exp2(x):
    """Within 2 ulp, as ex2.approx is, and exact at integers."""
    noise = np.sin(np.nan_to_num(x % 1).astype(np.float64) * 1e7) * 2.0**-23
    return (np.exp2(x.astype(np.float64)) * (1 + noise)).astype(np.float32)


InterpreterBuilder.create_dot = _create_dot
InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
InterpreterBuilder.create_exp2 = lambda builder, x: builder.unary_op(x, _exp2)
InterpreterBuilder.create_exp = lambda builder, x: builder.unary_op(x, lambda x: _exp2(x * np.float32(np.log2(np.e))))
InterpreterBuilder.create_fdiv = lambda builder, a, b: builder.binary_op(a, b, lambda a, b: a * (1 / b))
tiles.INTERPRETED = tl.constexpr(False)  # so that `dot` takes bfloat16 as it does on a GPU
backends.INTERPRETED_DTYPES.append(torch.bfloat16)
