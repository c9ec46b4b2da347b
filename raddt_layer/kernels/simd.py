"""Explicit vectors and raw pointers for numba.

LLVM does not vectorise the short loops of a tree walk by itself. A vector here is one of LLVM's own vector
types, which it lowers to whatever the processor has. Pointers carry no reference count and no bounds check:
take them only from a kernel's arguments, which outlive the call.
"""

import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from .jit import subroutine
from .layout import CHUNK, LANES

Vec = Any
Pointer = Any


class _VectorType(types.Type):
    def __init__(self, dtype: Any, element: Any, lanes: int) -> None:
        self.dtype = dtype
        self.llvm = ir.VectorType(element, lanes)
        super().__init__(name=f"{dtype}x{lanes}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


_SINGLE = _VectorType(types.float32, ir.FloatType(), LANES)
_CHUNK = _VectorType(types.float32, ir.FloatType(), CHUNK)
_DOUBLE = _VectorType(types.float64, ir.DoubleType(), 4)
_VECTORS = (_SINGLE, _CHUNK, _DOUBLE)
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)
_MANTISSA_BITS = 23  # of a float32


def _instruction(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Teach numba a function, given as one from argument types to (signature, emit(builder, *values)).

    This is numba's low-level extension API. Its `intrinsic` would do too, but takes longer to compile.
    """
    type_callable(typer)(lambda _context: wraps(typer)(lambda *kinds: typer(*map(types.unliteral, kinds))[0]))

    @lower_builtin(typer, types.VarArg(types.Any))
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, emit = typer(*signature.args)
        given = zip(signature.args, values, strict=True)
        result = emit(builder, *(_first_element(context, builder, kind, value) for kind, value in given))
        return context.get_dummy_value() if signature.return_type == types.void else result

    return typer


def _first_element(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """An instruction gets an array as the address of its data, and any other value as it is."""
    return context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value


def _llvm(builder: Any, name: str, *vectors: Any) -> Any:
    kind = vectors[0].type
    full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    return builder.call(builder.module.declare_intrinsic(full_name, fnty=signature), vectors)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes)))


def _address(builder: Any, base: Any, offset: Any, element: Any, lanes: int) -> Any:
    return builder.bitcast(builder.gep(base, [offset]), ir.VectorType(element, lanes).as_pointer())


def _choice(comparison: str, a: Any, b: Any) -> Any:
    """The signature and the code of `b if b <comparison> a else a`."""
    whole = isinstance(a, types.Integer) and isinstance(b, types.Integer)
    kind = types.intp if whole else types.float64

    def emit(builder: Any, first: Any, second: Any) -> Any:
        compare = builder.icmp_signed if whole else builder.fcmp_ordered
        return builder.select(compare(comparison, second, first), second, first)

    return kind(kind, kind), emit


def _fill(builder: Any, value: Any, vector: _VectorType) -> Any:
    first = builder.insert_element(ir.Constant(vector.llvm, ir.Undefined), value, _INT(0))
    return _shuffle(builder, first, first, [0] * vector.llvm.count)


@_instruction
def pointer(base: Any, _offset: Any) -> Any:
    """The address of element `offset` of a C-contiguous array, or from a pointer on."""
    if isinstance(base, types.Array) and base.layout != "C":
        raise TypeError(f"pointer needs a C-contiguous array, got {base}")
    return types.CPointer(base.dtype)(base, types.intp), lambda b, data, offset: b.gep(data, [offset])


@_instruction
def short_loops() -> Any:
    """Ask LLVM not to unroll the calling function's loops: for a few, varying turns that only adds branches."""
    return types.void(), lambda builder: builder.function.attributes.add("optsize")


@_instruction
def always_inline() -> Any:
    """Have the calling function inlined even where `short_loops` would keep LLVM from it."""
    return types.void(), lambda builder: builder.function.attributes.add("alwaysinline")


@_instruction
def smaller(a: Any, b: Any) -> Any:
    """`min` of two numbers, for which numba would compile a function of its own."""
    return _choice("<", a, b)


@_instruction
def larger(a: Any, b: Any) -> Any:
    return _choice(">", a, b)


@_instruction
def load(base: Any, _offset: Any) -> Any:
    """LANES float32 values from `base[offset:]`."""
    return _SINGLE(base, types.intp), lambda b, p, i: b.load(_address(b, p, i, ir.FloatType(), LANES), align=4)


@_instruction
def load_chunk(base: Any, _offset: Any) -> Any:
    return _CHUNK(base, types.intp), lambda b, p, i: b.load(_address(b, p, i, ir.FloatType(), CHUNK), align=4)


@_instruction
def load_like(like: Any, base: Any, _offset: Any) -> Any:
    """`load` or `load_chunk`, whichever gives a vector as wide as `like`."""
    lanes = like.llvm.count
    return like(like, base, types.intp), lambda b, _, p, i: b.load(_address(b, p, i, ir.FloatType(), lanes), align=4)


@_instruction
def load_double(base: Any, _offset: Any) -> Any:
    """Four float32 or float64 values from `base[offset:]`, as float64."""

    def emit(builder: Any, address: Any, offset: Any) -> Any:
        if base.dtype == types.float64:
            return builder.load(_address(builder, address, offset, ir.DoubleType(), 4), align=8)
        return builder.fpext(builder.load(_address(builder, address, offset, ir.FloatType(), 4), align=4), _DOUBLE.llvm)

    return _DOUBLE(base, types.intp), emit


@_instruction
def prefetch(base: Any, _offset: Any) -> Any:
    """Start to bring `base[offset]` to the second-level cache. The address need not be valid."""
    to_read, second_level, as_data = _INT(0), _INT(2), _INT(1)

    def emit(builder: Any, address: Any, offset: Any) -> None:
        byte = builder.bitcast(builder.gep(address, [offset]), ir.IntType(8).as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [byte.type, _INT, _INT, _INT])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        builder.call(function, [byte, to_read, second_level, as_data])

    return types.void(base, types.intp), emit


@_instruction
def store(base: Any, _offset: Any, vector: Any) -> Any:
    signature = types.void(base, types.intp, vector)
    return signature, lambda b, p, i, v: b.store(v, _address(b, p, i, ir.FloatType(), vector.llvm.count), align=4)


@_instruction
def add_to(base: Any, _offset: Any, vector: Any) -> Any:
    """base[offset:] += vector."""

    def emit(builder: Any, start: Any, offset: Any, addend: Any) -> None:
        address = _address(builder, start, offset, vector.llvm.element, vector.llvm.count)
        builder.store(builder.fadd(builder.load(address, align=4), addend), address, align=4)

    return types.void(base, types.intp, vector), emit


@_instruction
def splat(_value: Any) -> Any:
    """The value in each of LANES lanes."""
    return _SINGLE(types.float32), lambda b, value: _fill(b, value, _SINGLE)


@_instruction
def splat_chunk(_value: Any) -> Any:
    return _CHUNK(types.float32), lambda b, value: _fill(b, value, _CHUNK)


@_instruction
def splat_like(like: Any, _value: Any) -> Any:
    return like(like, types.float32), lambda b, _, value: _fill(b, value, like)


@_instruction
def splat_double(_value: Any) -> Any:
    return _DOUBLE(types.float64), lambda b, value: _fill(b, value, _DOUBLE)


@_instruction
def fma(a: Any, _b: Any, _c: Any) -> Any:
    """a * b + c."""
    return a(a, a, a), lambda b, *vectors: _llvm(b, "fmuladd", *vectors)


@_instruction
def absolute(a: Any) -> Any:
    return a(a), lambda b, vector: _llvm(b, "fabs", vector)


@_instruction
def log(a: Any) -> Any:
    return a(a), lambda b, vector: _llvm(b, "log", vector)


@_instruction
def if_greater(a: Any, _b: Any, _then: Any, _otherwise: Any) -> Any:
    """Per lane, `then if a > b else otherwise`."""
    return a(a, a, a, a), lambda b, left, right, then, other: b.select(b.fcmp_ordered(">", left, right), then, other)


@_instruction
def any_nonzero(a: Any) -> Any:
    """1 if any lane is not zero (NaN is not), else 0."""

    def emit(builder: Any, vector: Any) -> Any:
        lanes = builder.bitcast(builder.fcmp_unordered("!=", vector, ir.Constant(a.llvm, None)), ir.IntType(LANES))
        return builder.zext(builder.icmp_unsigned("!=", lanes, lanes.type(0)), ir.IntType(64))

    return types.int64(a), emit


@_instruction
def total(a: Any) -> Any:
    """The sum of the lanes, always in the same order."""

    def emit(builder: Any, vector: Any) -> Any:
        while vector.type.count > 1:
            half = vector.type.count // 2
            halves = (_shuffle(builder, vector, vector, range(start, start + half)) for start in (0, half))
            vector = builder.fadd(*halves)
        return builder.extract_element(vector, _INT(0))

    return a.dtype(a), emit


@_instruction
def pair_sums(a: Any, _b: Any) -> Any:
    """The sums of neighbouring lanes: those of `a`, then those of `b`."""

    def emit(builder: Any, first: Any, second: Any) -> Any:
        even, odd = (_shuffle(builder, first, second, range(start, 2 * a.llvm.count, 2)) for start in (0, 1))
        return builder.fadd(even, odd)

    return a(a, a), emit


@_instruction
def transpose(base: Any, _offset: Any, _stride: Any, _target: Any, _target_offset: Any, _target_stride: Any) -> Any:
    """Write one block of 8 × 8 float32 values to the target, transposed."""
    # Each stage interleaves pairs of rows: the lanes of the first result, those of the second, and the pairs.
    stages = [
        ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15], [(0, 1), (2, 3), (4, 5), (6, 7)]),
        ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15], [(0, 2), (1, 3), (4, 6), (5, 7)]),
        ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15], [(0, 4), (1, 5), (2, 6), (3, 7)]),
    ]

    def emit(builder: Any, *arguments: Any) -> None:
        def row(address: Any, offset: Any, stride: Any, index: int) -> Any:
            start = builder.add(offset, builder.mul(stride, stride.type(index)))
            return _address(builder, address, start, ir.FloatType(), CHUNK)

        rows = [builder.load(row(*arguments[:3], index), align=4) for index in range(CHUNK)]  # type: ignore[call-arg]
        for low, high, pairs in stages:
            rows = [_shuffle(builder, rows[i], rows[j], lanes) for i, j in pairs for lanes in (low, high)]
        for vector, index in zip(rows, [0, 4, 1, 5, 2, 6, 3, 7], strict=True):
            builder.store(vector, row(*arguments[3:], index), align=4)  # type: ignore[call-arg]

    return types.void(base, types.intp, types.intp, base, types.intp, types.intp), emit


@_instruction
def _low_bits_as_exponent(a: Any) -> Any:
    """2**(n - 127), for the integer n in the low bits of each lane."""
    shift = ir.Constant(_INTS, [_MANTISSA_BITS] * LANES)
    return a(a), lambda b, vector: b.bitcast(b.shl(b.bitcast(vector, _INTS), shift), a.llvm)


def _define_operator(operation: Any, name: str) -> None:
    type_callable(operation)(lambda _context: lambda a, b: a if a == b and a in _VECTORS else None)
    for vector in _VECTORS:
        lower_builtin(operation, vector, vector)(lambda _context, b, _signature, pair: getattr(b, name)(*pair))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

_ROUNDER = 1.5 * 2**_MANTISSA_BITS + 127  # adding this leaves round(x) + 127, a biased exponent, in the low bits
LOG2_E = float(np.log2(np.e))
LOWEST_POWER = -125.0  # of 2, short of the slow denormal range
# 1 + c1 x + ... + c5 x**5 has the least relative error from 2**x for |x| ≤ 1/2, which is 1e-7.
_C1, _C2, _C3, _C4, _C5 = 0.693146978, 0.240222421, 0.0555073375, 0.00967151297, 0.00132647274


@subroutine
def exp2(x: Vec, lowest: Vec) -> Vec:
    """2**max(x, lowest) within 3e-7 (relative), for x ≤ 0 and `lowest` ≥ LOWEST_POWER."""
    always_inline()
    x = if_greater(lowest, x, lowest, x)
    rounded = x + splat(_ROUNDER)
    rest = x - (rounded - splat(_ROUNDER))
    square = rest * rest
    high = fma(rest, splat(_C5), splat(_C4))
    middle = fma(square, high, fma(rest, splat(_C3), splat(_C2)))
    return fma(square, middle, fma(rest, splat(_C1), splat(1.0))) * _low_bits_as_exponent(rounded)


@subroutine
def exp(x: Vec) -> Vec:
    """e**x for x ≤ 0, within 3e-7 + 1e-7 |x| (relative). Stops at 2**LOWEST_POWER."""
    always_inline()
    return exp2(x * splat(LOG2_E), splat(LOWEST_POWER))
