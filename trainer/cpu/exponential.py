"""Powers of two without a library call, so that they run in vectors."""

import math
from typing import Any

from llvmlite import ir

from slotrain._native import emit_call, intrinsic

LOG2_E = 1 / math.log(2)
#: Of the series of 2^x, the highest first. It errs by 1.2e-7 at a half.
_TERMS = [math.log(2) ** n / math.factorial(n) for n in range(6, -1, -1)]
#: Added to a whole number, it leaves that number's exponent field in the lowest bits.
_TO_EXPONENT = 2.0**23 + 127


def emit_power_of_two(builder: Any, x: Any) -> Any:
    """For a vector of any length. It is 0 below -126.5 and stops at 2^127. NaN survives."""
    kind, words = x.type, ir.VectorType(ir.IntType(32), x.type.count)
    for comparison, bound in ("<", kind(-127.0)), (">", kind(127.0)):
        x = builder.select(builder.fcmp_ordered(comparison, x, bound), bound, x)
    whole = emit_call(builder, f"llvm.rint.v{kind.count}f32", kind, x)
    rest, power = builder.fsub(x, whole), kind(_TERMS[0])
    for term in _TERMS[1:]:
        power = emit_call(builder, f"llvm.fmuladd.v{kind.count}f32", kind, power, rest, kind(term))
    exponent = builder.bitcast(builder.fadd(whole, kind(_TO_EXPONENT)), words)
    return builder.fmul(power, builder.bitcast(builder.shl(exponent, words(23)), kind))


@intrinsic
def power_of_two(typing_context: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_power_of_two(builder, arguments[0])

    return vector(vector), emit
