"""Linear interpolation between the columns of an image row, as a Numba intrinsic.

For uint8 pixels on AVX2 and AVX-512, `pshufb` selects each lane's two pixels and `pmaddwd` blends
them. LLVM does not select those instructions by itself. Every other case blends three adjacent
vector loads.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from deep_forest_core.compute.simd import INT32, emit_call, emit_pointer, emit_shuffle
from deep_forest_core.compute.simd_f32 import LANE_COUNT

_FRACTION_BITS = 14
WEIGHT_ONE = 1 << _FRACTION_BITS  # The fixed-point scale of the interpolation weights.

_FLOATS = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INTEGERS = ir.VectorType(INT32, LANE_COUNT)
_TAP_COUNT = 3
_WORD_BITS = 16
_HALF_LANE_COUNT = LANE_COUNT // 2
_WINDOW_BYTES = 16  # `pshufb` selects within blocks of this size.
# The `pshufb` indices that expand the bytes 0 and 1 to two words. An index of 0x80 selects zero.
_FIRST_PAIR_INDICES = 0x8001_8000
_NEXT_PAIR_STEP = 0x0001_0001


@intrinsic
def interpolate_columns(_: Any, pixels: Any, index: Any, positions: Any, is_enabled: Any) -> Any:
    """Sample `pixels` at `index + lane + positions[lane]`, and multiply by `WEIGHT_ONE`.

    `positions` must be from 0 to 2. A lane is 0 where the mask `is_enabled` is false. The weights
    depend only on those two arguments, so LLVM hoists them out of a loop over rows.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_pointer(context, builder, signature, arguments)
        cpu_features = context.codegen().magic_tuple()[2].split(",")
        if pixels.dtype == types.uint8 and "+avx2" in cpu_features:
            has_avx512 = "+avx512bw" in cpu_features
            return _emit_shuffled_pairs(builder, pointer, *arguments[2:], has_avx512=has_avx512)
        return _emit_adjacent_loads(builder, pointer, *arguments[2:])

    return positions(pixels, index, positions, is_enabled), generate_code


def _emit_adjacent_loads(builder: Any, pointer: Any, positions: Any, is_enabled: Any) -> Any:
    zeros = _FLOATS(0.0)
    scale = builder.select(is_enabled, _FLOATS(float(WEIGHT_ONE)), zeros)
    terms = []
    for tap in range(_TAP_COUNT):
        distance = emit_call(builder, "llvm.fabs.v16f32", builder.fsub(positions, _FLOATS(tap)))
        weight = builder.fsub(_FLOATS(1.0), distance)
        weight = builder.select(builder.fcmp_ordered(">", weight, zeros), weight, zeros)
        values = _emit_load(builder, pointer, tap, LANE_COUNT)
        if values.type != _FLOATS:
            values = builder.uitofp(values, _FLOATS)
        terms.append(builder.fmul(values, builder.fmul(weight, scale), flags=["contract"]))
    total = builder.fadd(terms[0], terms[1], flags=["contract"])
    return builder.fadd(total, terms[2], flags=["contract"])


def _emit_shuffled_pairs(
    builder: Any, pointer: Any, positions: Any, is_enabled: Any, *, has_avx512: bool
) -> Any:
    indices, weights = _emit_pair_selection(builder, positions, is_enabled)
    # Each half of the lanes reads one window, which is broadcast to both of its 128-bit blocks.
    starts = 0, _HALF_LANE_COUNT
    windows = [
        emit_shuffle(
            builder, _emit_load(builder, pointer, start, _WINDOW_BYTES), [*range(_WINDOW_BYTES)] * 2
        )
        for start in starts
    ]
    if has_avx512:
        names = "llvm.x86.avx512.pshuf.b.512", "llvm.x86.avx512.pmaddw.d.512"
        sums = _emit_pair_sums(builder, names, _emit_concat(builder, *windows), indices, weights)
        return builder.sitofp(sums, _FLOATS)
    names = "llvm.x86.avx2.pshuf.b", "llvm.x86.avx2.pmadd.wd"
    halves = []
    for start, window in zip(starts, windows, strict=True):
        lanes = [*range(start, start + _HALF_LANE_COUNT)]
        operands = emit_shuffle(builder, indices, lanes), emit_shuffle(builder, weights, lanes)
        halves.append(_emit_pair_sums(builder, names, window, *operands))
    return builder.sitofp(_emit_concat(builder, *halves), _FLOATS)


def _emit_pair_selection(builder: Any, positions: Any, is_enabled: Any) -> tuple[Any, Any]:
    """Emit each lane's four `pshufb` indices and its two 16-bit weights, packed as int32."""
    scaled = builder.fmul(positions, _FLOATS(float(WEIGHT_ONE)))
    fixed_point = builder.fptosi(builder.fadd(scaled, _FLOATS(0.5)), _INTEGERS)
    columns = builder.lshr(fixed_point, _INTEGERS(_FRACTION_BITS))
    lane_indices = [
        _FIRST_PAIR_INDICES + lane % _HALF_LANE_COUNT * _NEXT_PAIR_STEP
        for lane in range(LANE_COUNT)
    ]
    indices = builder.add(_INTEGERS(lane_indices), _emit_word_pairs(builder, columns, columns))
    right = builder.and_(fixed_point, _INTEGERS(WEIGHT_ONE - 1))
    weights = _emit_word_pairs(builder, builder.sub(_INTEGERS(WEIGHT_ONE), right), right)
    return indices, builder.select(is_enabled, weights, _INTEGERS(0))


def _emit_pair_sums(
    builder: Any, intrinsic_names: tuple[str, str], window: Any, indices: Any, weights: Any
) -> Any:
    shuffle_name, multiply_name = intrinsic_names
    word_type = ir.VectorType(ir.IntType(_WORD_BITS), 2 * weights.type.count)
    pairs = emit_call(builder, shuffle_name, window, builder.bitcast(indices, window.type))
    operands = builder.bitcast(pairs, word_type), builder.bitcast(weights, word_type)
    return emit_call(builder, multiply_name, *operands, result_type=weights.type)


def _emit_word_pairs(builder: Any, low: Any, high: Any) -> Any:
    return builder.or_(low, builder.shl(high, _INTEGERS(_WORD_BITS)))


def _emit_concat(builder: Any, first: Any, second: Any) -> Any:
    lane_count = 2 * first.type.count
    lane_order = ir.VectorType(INT32, lane_count)([*range(lane_count)])
    return builder.shuffle_vector(first, second, lane_order)


def _emit_load(builder: Any, pointer: Any, offset: int, lane_count: int) -> Any:
    vector_type = ir.VectorType(pointer.type.pointee, lane_count)
    start = builder.gep(pointer, [INT32(offset)])
    return builder.load(builder.bitcast(start, vector_type.as_pointer()), align=1)
