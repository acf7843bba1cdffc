"""A hint to the processor, for loops that jump about in arrays too large for its caches."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils


def prefetch(vector: np.ndarray, index: int) -> None:
    """Start to load an element that is needed soon. It changes no result, and checks no bounds."""


@extending.intrinsic
def _prefetch(_: Any, vector: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(vector)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        flags = [ir.IntType(32)(flag) for flag in (0, 3, 1)]  # to read, to keep, and of data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(flag.type for flag in flags)])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *flags])

    return types.void(vector, types.intp), generate


@extending.overload(prefetch, jit_options={"forceinline": True, "_nrt": False})
def _compiled(vector, index):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    return lambda vector, index: _prefetch(vector, index)
