"""`steps`, a `range` for kernels.

numba's own `range` works out its length first and guards against a step of 0. That is slow to compile, and leaves
half a dozen needless instructions in each turn of a short loop.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model, type_callable


def steps(start: int, stop: int, step: int = 1) -> range:
    """`range(start, stop, step)`, for a step that is not 0."""
    return range(start, stop, step)


class _StepsType(types.SimpleIteratorType):
    pass


@register_model(_StepsType)
class _StepsModel(models.StructModel):
    def __init__(self, manager: Any, kind: _StepsType) -> None:
        fields = [("next", types.EphemeralPointer(types.intp)), ("stop", types.intp), ("step", types.intp)]
        super().__init__(manager, kind, fields)


_STEPS = _StepsType("steps", types.intp)


@type_callable(steps)
def _type_steps(_context: Any) -> Any:
    return lambda start, stop, step=None: _STEPS


@lower_builtin(steps, types.VarArg(types.Integer))
def _begin(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    arguments = zip(values, signature.args, strict=True)
    start, stop, *step = (context.cast(builder, value, kind, types.intp) for value, kind in arguments)
    fields = [cgutils.alloca_once_value(builder, start), stop, step[0] if step else start.type(1)]
    return cgutils.make_anonymous_struct(builder, fields)


@lower_builtin("getiter", _StepsType)
def _iterate(_context: Any, _builder: Any, _signature: Any, values: Any) -> Any:
    return values[0]


@lower_builtin("iternext", _StepsType)
@iternext_impl(RefType.UNTRACKED)
def _advance(_context: Any, builder: Any, _signature: Any, values: Any, result: Any) -> None:
    address, stop, step = cgutils.unpack_tuple(builder, values[0], 3)
    current = builder.load(address)
    rising = builder.icmp_signed(">", step, step.type(0))
    below = builder.icmp_signed("<", current, stop)
    above = builder.icmp_signed(">", current, stop)
    result.set_valid(builder.select(rising, below, above))
    result.yield_(current)
    builder.store(builder.add(current, step, flags=["nsw"]), address)
