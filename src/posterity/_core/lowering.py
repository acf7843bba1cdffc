"""Less LLVM code for the same function, since writing and optimising it is most of compiling."""

from typing import Any

from numba.core import cgutils, types
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering

_SCALARS = types.Number, types.Boolean


class _BriefLower(Lower):
    def delvar(self, name: str) -> None:
        """With no reference counts there is nothing to release."""
        if self.context.enable_nrt:
            super().delvar(name)

    def lower_getitem(self, resty: Any, expr: Any, value: Any, index: Any, signature: Any) -> Any:
        if (address := self._address(value, index)) is None:
            return super().lower_getitem(resty, expr, value, index, signature)
        dtype = self.typeof(value.name).dtype
        element = self.context.unpack_value(self.builder, dtype, address)
        return self.context.cast(self.builder, element, dtype, resty)

    def lower_setitem(self, target: Any, index: Any, value: Any, signature: Any) -> None:
        is_scalar = isinstance(self.typeof(value.name), _SCALARS)
        if not is_scalar or (address := self._address(target, index)) is None:
            super().lower_setitem(target, index, value, signature)
        else:
            dtype = self.typeof(target.name).dtype
            self.context.pack_value(self.builder, dtype, self._cast_var(value, dtype), address)

    def _address(self, array: Any, index: Any) -> Any:
        """Of one number in a contiguous array, without Numba's copy of the array's header."""
        kind, index_kind = self.typeof(array.name), self.typeof(index.name)
        is_tuple = isinstance(index_kind, types.BaseTuple)
        axes = list(index_kind) if is_tuple else [index_kind]
        if not (
            type(kind) is types.Array
            and (kind.layout, kind.ndim, kind.aligned) == ("C", len(axes), True)
            and kind.ndim
            and isinstance(kind.dtype, _SCALARS)
            and all(isinstance(axis, types.Integer) for axis in axes)
            and not self.context.enable_boundscheck
        ):
            return None
        builder, header, given = self.builder, self.loadvar(array.name), self.loadvar(index.name)
        field = self.context.data_model_manager[kind].get_field_position
        positions, offset = cgutils.unpack_tuple(builder, given) if is_tuple else [given], None
        for number, (axis, position) in enumerate(zip(axes, positions, strict=True)):
            at = self.context.cast(builder, position, axis, types.intp)
            size = builder.extract_value(header, [field("shape"), number])
            if axis.signed:
                at = builder.select(cgutils.is_neg_int(builder, at), builder.add(at, size), at)
            offset = at if offset is None else builder.add(builder.mul(offset, size), at)
        return builder.gep(builder.extract_value(header, field("data")), [offset])


class BriefLowering(NativeLowering):
    lowering_class = _BriefLower
