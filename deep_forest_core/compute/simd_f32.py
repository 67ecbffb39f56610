"""Vectors of 16 float32 values as Numba values, for kernels that LLVM does not auto-vectorize.

The functions emit generic LLVM vector instructions, so one source compiles to AVX-512, AVX2 or
NEON. Arithmetic, comparisons, `min` and `max` are overloaded, and scalar operands are broadcast.
Indices are flat offsets into C-contiguous arrays, and are not bounds-checked.
"""

import operator
from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin

from deep_forest_core.compute.simd import (
    INT32,
    VectorType,
    emit_call,
    emit_pointer,
    emit_store,
)

LANE_COUNT = 16
_LLVM_FLOATS = ir.VectorType(ir.FloatType(), LANE_COUNT)
_LLVM_INTEGERS = ir.VectorType(INT32, LANE_COUNT)
_FLOAT_VECTOR = VectorType("Lanes", types.float32, _LLVM_FLOATS)
_MASK_VECTOR = VectorType("LaneMask", types.boolean, ir.VectorType(ir.IntType(1), LANE_COUNT))
_OFFSET_VECTOR = VectorType("LaneOffsets", types.int32, _LLVM_INTEGERS)
_FMA_FLAGS = ("contract",)
_PREFETCH_HINTS = (0, 2, 1)  # read access, moderate locality, data cache
_create_codegen = _FLOAT_VECTOR.create_codegen


def _emit_float_conversion(builder: Any, vector: Any) -> Any:
    return vector if vector.type == _LLVM_FLOATS else builder.uitofp(vector, _LLVM_FLOATS)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load consecutive values of a float32 or unsigned integer array."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_pointer(context, builder, signature, arguments, LANE_COUNT)
        return _emit_float_conversion(builder, builder.load(pointer, align=1))

    return _FLOAT_VECTOR(array, index), generate_code


@intrinsic
def store(_: Any, array: Any, index: Any, values: Any) -> Any:
    """Overwrite consecutive values of a float32 array."""
    return types.void(array, index, values), emit_store


@intrinsic
def store_interleaved(_: Any, array: Any, index: Any, bands: Any) -> Any:
    """Store a tuple of vectors as interleaved pixels, in a float32 or unsigned integer array."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        element_count = LANE_COUNT * len(bands)
        pointer = emit_pointer(context, builder, signature, arguments, element_count)
        pixels = ir.Constant(ir.VectorType(ir.FloatType(), element_count), ir.Undefined)
        for offset in range(element_count):
            lane, band = divmod(offset, len(bands))
            vector = builder.extract_value(arguments[2], band)
            value = builder.extract_element(vector, INT32(lane))
            pixels = builder.insert_element(pixels, value, INT32(offset))
        if array.dtype != types.float32:
            stored_type = ir.VectorType(context.get_data_type(array.dtype), element_count)
            pixels = builder.fptoui(pixels, stored_type)
        builder.store(pixels, pointer, align=1)

    return types.void(array, index, bands), generate_code


@intrinsic
def add_adjacent(_: Any, array: Any, index: Any, left: Any, right: Any) -> Any:
    """Add `left` to the values from `index`, and `right` to those from `index + 1`.

    Two overlapping updates would stall, because the second load must wait for the first store.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, right = arguments[2:]
        lane_order = ir.Constant(_LLVM_INTEGERS, [LANE_COUNT, *range(LANE_COUNT - 1)])
        shifted = builder.shuffle_vector(right, ir.Constant(_LLVM_FLOATS, None), lane_order)
        pointer = emit_pointer(context, builder, signature, arguments, LANE_COUNT)
        total = builder.fadd(builder.load(pointer, align=1), builder.fadd(left, shifted))
        builder.store(total, pointer, align=1)
        last = builder.gep(
            emit_pointer(context, builder, signature, arguments), [INT32(LANE_COUNT)]
        )
        last_value = builder.extract_element(right, INT32(LANE_COUNT - 1))
        builder.store(builder.fadd(builder.load(last), last_value), last)

    return types.void(array, index, left, right), generate_code


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    """Return whether `mask` is true in any lane."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), generate_code


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch an array element into the L2 cache."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_pointer(context, builder, signature, arguments)
        pointer = builder.bitcast(pointer, cgutils.voidptr_t)
        hints = map(INT32, _PREFETCH_HINTS)
        emit_call(builder, "llvm.prefetch.p0", pointer, *hints, result_type=ir.VoidType())

    return types.void(array, index), generate_code


@intrinsic
def compute_offsets(_: Any, rows: Any, stride: Any, columns: Any) -> Any:
    """Compute `rows * stride + columns` in int32, which stays exact for large images."""

    def emit_offsets(builder: Any, *operands: Any) -> Any:
        row, row_stride, column = (builder.fptosi(operand, _LLVM_INTEGERS) for operand in operands)
        return builder.add(builder.mul(row, row_stride), column)

    return _OFFSET_VECTOR(rows, stride, columns), _create_codegen(emit_offsets)


@intrinsic
def gather(_: Any, array: Any, index: Any, offsets: Any) -> Any:
    """Load the values at `index + offsets`, where `offsets` come from `compute_offsets`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base_pointer = emit_pointer(context, builder, signature, arguments)
        element_type = context.get_data_type(signature.args[0].dtype)
        vector = ir.Constant(ir.VectorType(element_type, LANE_COUNT), ir.Undefined)
        for lane in map(INT32, range(LANE_COUNT)):
            offset = builder.extract_element(arguments[2], lane)
            value = builder.load(builder.gep(base_pointer, [offset]))
            vector = builder.insert_element(vector, value, lane)
        return _emit_float_conversion(builder, vector)

    return _FLOAT_VECTOR(array, index, offsets), generate_code


@intrinsic
def gather_rows(_: Any, table: Any, row_indices: Any, index: Any) -> Any:
    """Load the rows `row_indices[index : index + 16]` of a float32 `table` with 16 columns.

    The result is a tuple with one vector per column. Loading whole rows and transposing them
    costs about as much as two calls of `gather`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table_data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        index_data = context.make_array(signature.args[1])(context, builder, arguments[1]).data
        first_row = builder.bitcast(table_data, _LLVM_FLOATS.as_pointer())
        first_index = builder.gep(index_data, arguments[2:])
        rows = []
        for lane in map(INT32, range(LANE_COUNT)):
            row_index = builder.load(builder.gep(first_index, [lane]))
            rows.append(builder.load(builder.gep(first_row, [row_index]), align=1))
        return context.make_tuple(builder, signature.return_type, _emit_transpose(builder, rows))

    return types.UniTuple(_FLOAT_VECTOR, LANE_COUNT)(table, row_indices, types.intp), generate_code


def _emit_transpose(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose 16 vectors with log2(16) rounds of perfect shuffles."""
    interleaved = [lane // 2 + lane % 2 * LANE_COUNT for lane in range(2 * LANE_COUNT)]
    lane_orders = [
        ir.Constant(_LLVM_INTEGERS, interleaved[:LANE_COUNT]),
        ir.Constant(_LLVM_INTEGERS, interleaved[LANE_COUNT:]),
    ]
    for _ in range(LANE_COUNT.bit_length() - 1):
        pairs = zip(vectors[: LANE_COUNT // 2], vectors[LANE_COUNT // 2 :], strict=True)
        vectors = [builder.shuffle_vector(*pair, order) for pair in pairs for order in lane_orders]
    return vectors


@intrinsic
def lane_indices(_: Any) -> Any:
    """Return the vector 0, 1, ..., 15."""
    indices = ir.Constant(_LLVM_FLOATS, [float(lane) for lane in range(LANE_COUNT)])
    return _FLOAT_VECTOR(), _create_codegen(lambda _: indices)


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    """Broadcast `scalar` to all lanes."""
    return _FLOAT_VECTOR(scalar), _create_codegen(lambda _, vector: vector)


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select each lane from `if_true` or `if_false`, according to `mask`."""
    codegen = _create_codegen(lambda builder, *operands: builder.select(*operands))
    return _FLOAT_VECTOR(mask, if_true, if_false), codegen


def _create_unary_codegen(name: str) -> Callable[..., Any]:
    return _create_codegen(lambda builder, x: emit_call(builder, f"llvm.{name}.v16f32", x))


@intrinsic
def floor(_: Any, values: Any) -> Any:
    """Round each lane down."""
    return _FLOAT_VECTOR(values), _create_unary_codegen("floor")


@intrinsic
def sqrt(_: Any, values: Any) -> Any:
    """Compute the square root of each lane."""
    return _FLOAT_VECTOR(values), _create_unary_codegen("sqrt")


@intrinsic
def fabs(_: Any, values: Any) -> Any:
    """Compute the absolute value of each lane."""
    return _FLOAT_VECTOR(values), _create_unary_codegen("fabs")


def _overload_operator(
    function: Callable[..., Any], result_type: VectorType, emit: Callable[..., Any]
) -> None:
    """Overload the binary `function` for calls with at least one vector operand.

    `numba.extending.overload` would compile a function for each combination of operand types.
    """

    class OperatorTemplate(AbstractTemplate):
        key = function

        def generic(self, operands: Any, _keywords: Any) -> Any:
            is_vector_operation = len(operands) == 2 and {*operands} & {_FLOAT_VECTOR, _MASK_VECTOR}
            return result_type(*map(types.unliteral, operands)) if is_vector_operation else None

    infer_global(function)(OperatorTemplate)
    scalars = types.Number, types.Boolean
    for operand_types in (
        (VectorType, VectorType),
        *product([VectorType], scalars),
        *product(scalars, [VectorType]),
    ):
        lower_builtin(function, *operand_types)(_create_codegen(emit))


def _overload_arithmetic(function: Callable[..., Any], instruction: str, *flags: str) -> None:
    _overload_operator(
        function,
        _FLOAT_VECTOR,
        lambda builder, left, right: getattr(builder, instruction)(left, right, flags=flags),
    )


def _overload_comparison(function: Callable[..., Any], predicate: str) -> None:
    _overload_operator(
        function,
        _MASK_VECTOR,
        lambda builder, left, right: builder.fcmp_ordered(predicate, left, right),
    )


def _overload_extremum(function: Callable[..., Any], predicate: str) -> None:
    # A NaN on the left selects the right operand, so `min(max(x, low), high)` is always in range.
    def emit_extremum(builder: Any, left: Any, right: Any) -> Any:
        return builder.select(builder.fcmp_ordered(predicate, left, right), left, right)

    _overload_operator(function, _FLOAT_VECTOR, emit_extremum)


_overload_arithmetic(operator.add, "fadd", *_FMA_FLAGS)
_overload_arithmetic(operator.sub, "fsub", *_FMA_FLAGS)
_overload_arithmetic(operator.mul, "fmul", *_FMA_FLAGS)
_overload_arithmetic(operator.truediv, "fdiv")
_overload_comparison(operator.lt, "<")
_overload_comparison(operator.gt, ">")
_overload_comparison(operator.ge, ">=")
_overload_extremum(min, "<")
_overload_extremum(max, ">")
_overload_operator(
    operator.and_, _MASK_VECTOR, lambda builder, left, right: builder.and_(left, right)
)
