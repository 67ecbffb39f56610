"""LLVM vectors as Numba values: the code generation that `simd_f32` and `simd_u8` share."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

INT32 = ir.IntType(32)


class VectorType(types.Type):
    """The Numba type of an LLVM vector.

    Attributes:
        element_type: The Numba type of one lane.
        llvm_type: The LLVM type of the vector.
    """

    def __init__(self, name: str, element_type: Any, llvm_type: Any) -> None:
        super().__init__(name)
        self.element_type = element_type
        self.llvm_type = llvm_type

    def emit_broadcast(self, builder: Any, scalar: Any) -> Any:
        """Emit a vector with `scalar` in every lane."""
        undefined = ir.Constant(self.llvm_type, ir.Undefined)
        vector = builder.insert_element(undefined, scalar, INT32(0))
        return emit_shuffle(builder, vector, [0] * self.llvm_type.count)

    def create_codegen(self, emit: Callable[..., Any]) -> Callable[..., Any]:
        """Return a code generator that calls `emit(builder, *operands)` with scalars broadcast."""

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = []
            for argument_type, operand in zip(signature.args, arguments, strict=True):
                if not isinstance(argument_type, VectorType):
                    scalar = context.cast(builder, operand, argument_type, self.element_type)
                    operand = self.emit_broadcast(builder, scalar)
                operands.append(operand)
            return emit(builder, *operands)

        return generate_code


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def emit_shuffle(builder: Any, vector: Any, lane_order: list[int]) -> Any:
    """Emit the vector whose lane k is lane `lane_order[k]` of `vector`."""
    indices = ir.Constant(ir.VectorType(INT32, len(lane_order)), lane_order)
    return builder.shuffle_vector(vector, vector, indices)


def emit_call(builder: Any, name: str, *operands: Any, result_type: Any = None) -> Any:
    """Emit a call of an LLVM intrinsic. `result_type` defaults to the first operand's type."""
    operand_types = [operand.type for operand in operands]
    signature = ir.FunctionType(result_type or operand_types[0], operand_types)
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def emit_pointer(
    context: Any, builder: Any, signature: Any, arguments: Any, lane_count: int = 0
) -> Any:
    """Emit a pointer into an array, from `arguments` that start with (array, flat index).

    It points to a vector of `lane_count` elements, or to one element if `lane_count` is 0.
    """
    array_type, index_type = signature.args[:2]
    data = context.make_array(array_type)(context, builder, arguments[0]).data
    pointer = builder.gep(data, [context.cast(builder, arguments[1], index_type, types.intp)])
    if not lane_count:
        return pointer
    vector_type = ir.VectorType(context.get_data_type(array_type.dtype), lane_count)
    return builder.bitcast(pointer, vector_type.as_pointer())


def emit_store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Emit an unaligned store, from the `arguments` (array, flat index, vector)."""
    vector = arguments[2]
    pointer = emit_pointer(context, builder, signature, arguments, vector.type.count)
    builder.store(vector, pointer, align=1)
