"""The vector code of `quantized_search`, as LLVM IR. numba's loop vectorizer does not produce it."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLOCK_SIZE = 64  # items; one bit each in a uint64 mask, and four 256-bit registers of int16 sums
_LANES = 16
_INT8, _INT16, _INT32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_CODES, _SUMS = ir.VectorType(_INT8, 2 * _LANES), ir.VectorType(_INT16, _LANES)
_BOUNDS = ir.VectorType(ir.FloatType(), BLOCK_SIZE)


@intrinsic
def multiply_add(_typing_context: Any, _a: Any, _b: Any, _c: Any) -> Any:
    """float32 `a * b + c`, fused where the processor has FMA, as in the C++ kernels."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _call(builder, "llvm.fmuladd.f32", ir.FloatType(), arguments)

    return types.float32(types.float32, types.float32, types.float32), generate_code


@intrinsic
def count_trailing_zeros(_typing_context: Any, _bits: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), generate_code


@intrinsic
def bound_block(
    _typing_context: Any, tables: Any, _block: Any, _excluded: Any, queries: Any, rows: Any, _prefetch: Any, bounds: Any
) -> Any:
    """Compute upper bounds on the scores of the queries `rows` in `block`, and return the maximum of each query.

    A bound is -inf where the item's bit in the query's entry of `excluded` is set, and +inf in place of NaN.

    Args:
        tables: The items' codes, scales and offsets, as in `QuantizedVectors`.
        queries: The codes [rows, pairs + 1] and the terms [rows, 2] from `_quantize_queries`.
        rows: A tuple of one or two indices. Two queries share each load of the items' codes.
        prefetch: A byte offset from the block's codes, and the number of bytes to prefetch per pair of dimensions.
        bounds: None, or [BLOCK_SIZE] for the bounds of the last query.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def unpack_arrays(tuple_type: Any, value: Any) -> list[Any]:
            members = zip(tuple_type, cgutils.unpack_tuple(builder, value), strict=True)
            return [context.make_array(array_type)(context, builder, array) for array_type, array in members]

        codes, scales, offsets = unpack_arrays(tables, arguments[0])
        query_codes, query_terms = unpack_arrays(queries, arguments[3])
        block, (row_bits, row_indices) = arguments[1], (cgutils.unpack_tuple(builder, arguments[n]) for n in (2, 4))
        all_sums = _multiply_block(context, builder, codes, block, query_codes, row_indices, arguments[5])
        item_terms = [_load(builder, _get_pointer(builder, array, _BOUNDS, block), 0) for array in (scales, offsets)]
        maxima = []
        for row, excluded, sums in zip(row_indices, row_bits, all_sums, strict=True):
            terms = _get_pointer(builder, query_terms, ir.FloatType(), builder.add(row, row))
            row_terms = [_broadcast(builder, _load(builder, terms, index), BLOCK_SIZE) for index in range(2)]
            values = builder.sitofp(sums, _BOUNDS)
            for factor, addend in (row_terms, item_terms):
                values = _call(builder, f"llvm.fmuladd.v{BLOCK_SIZE}f32", _BOUNDS, [values, factor, addend])
            values = _mask_bounds(builder, values, excluded)
            if bounds != types.none:
                output = context.make_array(bounds)(context, builder, arguments[6])
                builder.store(values, _get_pointer(builder, output, _BOUNDS, _INT32(0)), align=1)
            maxima.append(_reduce_maximum(builder, values))
        return context.make_tuple(builder, signature.return_type, maxima)

    masks, indices, results = (types.UniTuple(dtype, len(rows)) for dtype in (types.uint64, types.intp, types.float32))
    return results(tables, types.intp, masks, queries, indices, types.UniTuple(types.intp, 2), bounds), generate_code


def _multiply_block(
    context: Any, builder: Any, codes: Any, block: Any, query_codes: Any, rows: list[Any], prefetch: Any
) -> list[Any]:
    """For each of `rows`, the int16 inner products [BLOCK_SIZE] of its codes with those of the block's items."""
    pair_count, register_count = builder.extract_value(codes.shape, 1), BLOCK_SIZE // _LANES
    block_codes = _get_pointer(builder, codes, ir.ArrayType(_CODES, register_count), builder.mul(block, pair_count))
    prefetch_start, prefetch_step = cgutils.unpack_tuple(builder, prefetch)
    prefetch_pointer = builder.gep(builder.bitcast(block_codes, _INT8.as_pointer()), [prefetch_start])
    row_size = builder.extract_value(query_codes.shape, 1)
    queries, accumulators = [_get_pointer(builder, query_codes, _INT32, builder.mul(row, row_size)) for row in rows], []
    for query in queries:
        initial_sums = _broadcast(builder, builder.trunc(_load(builder, query, pair_count), _INT16), _LANES)
        accumulators.append([cgutils.alloca_once_value(builder, initial_sums) for _ in range(register_count)])
    with cgutils.for_range(builder, pair_count) as loop:
        address = builder.gep(prefetch_pointer, [builder.mul(loop.index, prefetch_step)])
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _INT32(0), _INT32(3), _INT32(1)])
        pair_codes = builder.bitcast(builder.gep(block_codes, [loop.index]), _CODES.as_pointer())
        for query, row_accumulators in zip(queries, accumulators, strict=True):
            query_pair = builder.bitcast(_broadcast(builder, _load(builder, query, loop.index), _LANES // 2), _CODES)
            for index, accumulator in enumerate(row_accumulators):
                products = _multiply_pairs(context, builder, _load(builder, pair_codes, index), query_pair)
                builder.store(builder.add(builder.load(accumulator), products), accumulator)
    return [_concatenate(builder, list(map(builder.load, row_accumulators))) for row_accumulators in accumulators]


def _mask_bounds(builder: Any, values: Any, excluded: Any) -> Any:
    infinity, negative_infinity = (_BOUNDS([float(text)] * BLOCK_SIZE) for text in ("inf", "-inf"))
    values = builder.select(builder.fcmp_ordered("<", values, infinity), values, infinity)
    result = cgutils.alloca_once_value(builder, values)
    with builder.if_then(builder.icmp_unsigned("!=", excluded, excluded.type(0)), likely=False):
        is_excluded = builder.bitcast(excluded, ir.VectorType(ir.IntType(1), BLOCK_SIZE))
        builder.store(builder.select(is_excluded, negative_infinity, values), result)
    return builder.load(result)


def _reduce_maximum(builder: Any, values: Any) -> Any:
    while (half := values.type.count // 2) > 0:
        low, high = (_shuffle(builder, values, values, range(start, start + half)) for start in (0, half))
        values = builder.select(builder.fcmp_ordered(">", low, high), low, high)
    return builder.extract_element(values, _INT32(0))


def _multiply_pairs(context: Any, builder: Any, unsigned_codes: Any, signed_codes: Any) -> Any:
    """The int16 sums of adjacent products. The caller ensures that none overflows, since AVX2 would saturate it."""
    if _has_avx2(context):
        return _call(builder, "llvm.x86.avx2.pmadd.ub.sw", _SUMS, [unsigned_codes, signed_codes])
    wide_type = ir.VectorType(_INT16, 2 * _LANES)
    products = builder.mul(builder.zext(unsigned_codes, wide_type), builder.sext(signed_codes, wide_type))
    return builder.add(*(_shuffle(builder, products, products, range(first, 2 * _LANES, 2)) for first in (0, 1)))


def _has_avx2(context: Any) -> bool:
    _triple, _processor, features = context.codegen().magic_tuple()  # also the key of numba's disk cache
    return "+avx2" in features.split(",")


def _call(builder: Any, name: str, return_type: Any, arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(list(lanes)))


def _broadcast(builder: Any, value: Any, lane_count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, lane_count)(None), value, _INT32(0))
    return _shuffle(builder, vector, vector, [0] * lane_count)


def _concatenate(builder: Any, vectors: list[Any]) -> Any:
    if len(vectors) == 1:
        return vectors[0]
    low, high = _concatenate(builder, vectors[: len(vectors) // 2]), _concatenate(builder, vectors[len(vectors) // 2 :])
    return _shuffle(builder, low, high, range(2 * low.type.count))


def _get_pointer(builder: Any, array: Any, element_type: Any, index: Any) -> Any:
    return builder.gep(builder.bitcast(array.data, element_type.as_pointer()), [index])


def _load(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(builder.gep(pointer, [_INT32(index) if isinstance(index, int) else index]), align=1)
