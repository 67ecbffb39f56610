"""Vectors of 64 unsigned bytes as Numba values.

Scalar operands are broadcast. Indices are flat offsets into C-contiguous arrays, and are not
bounds-checked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from deep_forest_core.compute.simd import (
    VectorType,
    emit_call,
    emit_pointer,
    emit_shuffle,
    emit_store,
)

LANE_COUNT = 64
_BYTE_VECTOR = VectorType("ByteLanes", types.uint8, ir.VectorType(ir.IntType(8), LANE_COUNT))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load consecutive values of a uint8 array."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_pointer(context, builder, signature, arguments, LANE_COUNT)
        return builder.load(pointer, align=1)

    return _BYTE_VECTOR(array, index), generate_code


@intrinsic
def store(_: Any, array: Any, index: Any, values: Any) -> Any:
    """Overwrite consecutive values of a uint8 array."""
    return types.void(array, index, values), emit_store


@intrinsic
def average_neighbors(_: Any, values: Any) -> Any:
    """Average the two neighbours of each lane. The first and the last lane are not meaningful."""

    def emit_neighbor_average(builder: Any, vector: Any) -> Any:
        left = emit_shuffle(builder, vector, [LANE_COUNT - 1, *range(LANE_COUNT - 1)])
        right = emit_shuffle(builder, vector, [*range(1, LANE_COUNT), 0])
        return _emit_average(builder, left, right)

    return _BYTE_VECTOR(values), _BYTE_VECTOR.create_codegen(emit_neighbor_average)


def _define_binary_operation(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def apply_operation(_: Any, left: Any, right: Any) -> Any:
        return _BYTE_VECTOR(left, right), _BYTE_VECTOR.create_codegen(emit)

    return apply_operation


def _emit_intrinsic(name: str, builder: Any, left: Any, right: Any) -> Any:
    return emit_call(builder, f"llvm.{name}.v64i8", left, right)


def _emit_average(builder: Any, left: Any, right: Any) -> Any:
    """Emit the form that LLVM selects one instruction for.

    A sum in 16 bits is recognized too, but on AVX2 it then uses only half of each register.
    """
    ones = ir.Constant(_BYTE_VECTOR.llvm_type, [1] * LANE_COUNT)
    return builder.sub(builder.or_(left, right), builder.lshr(builder.xor(left, right), ones))


def _emit_absolute_difference(builder: Any, left: Any, right: Any) -> Any:
    return builder.sub(
        _emit_intrinsic("umax", builder, left, right), _emit_intrinsic("umin", builder, left, right)
    )


def _emit_circular_distance(builder: Any, left: Any, right: Any) -> Any:
    return emit_call(builder, "llvm.abs.v64i8", builder.sub(left, right), ir.IntType(1)(0))


def _emit_greater_mask(builder: Any, left: Any, right: Any) -> Any:
    return builder.sext(builder.icmp_unsigned(">", left, right), _BYTE_VECTOR.llvm_type)


add_saturating = _define_binary_operation(partial(_emit_intrinsic, "uadd.sat"))
subtract_saturating = _define_binary_operation(partial(_emit_intrinsic, "usub.sat"))
minimum = _define_binary_operation(partial(_emit_intrinsic, "umin"))
maximum = _define_binary_operation(partial(_emit_intrinsic, "umax"))
average_rounding_up = _define_binary_operation(_emit_average)
absolute_difference = _define_binary_operation(_emit_absolute_difference)
circular_distance = _define_binary_operation(_emit_circular_distance)
"""The distance modulo 256, from 0 to 128. It takes one instruction fewer than the plain one."""
compare_greater = _define_binary_operation(_emit_greater_mask)
"""Gives 255 in the lanes where the left operand is greater, and 0 in the others."""
