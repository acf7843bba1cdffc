"""Optimise a nested kernel once, with the entry point that calls it.

Numba links and optimises each function and makes its machine code, then does it all again in each
caller up the chain. Only entry points are ever run, so for the rest that work is skipped.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

_compiled: dict[tuple[Any, ...], Any] = {}


class _LinkOnlyLibrary(JITCodeLibrary):
    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _verify_declare_only_symbols(self) -> None:
        """Callees are still missing, on purpose."""

    def finalize(self) -> None:
        self.own_code = self._final_module.clone()
        self.needs: dict[Any, None] = {}  # a set in order
        for library in self._linking_libraries:
            self.needs |= {library: None} | getattr(library, "needs", {})
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # for which LLVM emits no code
        self._finalize_final_module()

    def _get_module_for_linking(self) -> Any:
        self._ensure_finalized()
        module = self.own_code.clone()
        # Numba's own libraries go last, since linking drops what nothing has yet asked of them.
        for library in sorted(self.needs, key=lambda each: not hasattr(each, "own_code")):
            code = getattr(library, "own_code", None) or library._get_module_for_linking()
            module.link_in(code, preserve=True)
        for function in module.functions:
            if not function.is_declaration and function.linkage.name == "external":
                function.linkage = "linkonce_odr"  # dropped wherever it is inlined
        return module


class LinkOnlyCompiler(Compiler):
    def compile_extra(self, func: Any) -> Any:
        # Numba asks again for each set of options among the callers, though ours do not vary.
        key = func, tuple(self.state.args)
        if key not in _compiled:
            self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), func.__name__)
            _compiled[key] = super().compile_extra(func)
        return _compiled[key]._replace(metadata={})  # each caller files its timings there
