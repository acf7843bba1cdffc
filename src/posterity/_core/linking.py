"""Compile in less time, by leaving out work that Numba repeats or that kernels have no use for.

Numba links and optimises each function and makes its machine code, then does it all again in each
caller up the chain. Only entry points are ever run, so a nested function is only linked.
"""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import PassManager
from numba.core.target_extension import CPU, jit_registry
from numba.core.typed_passes import NativeLowering
from numba.core.types.functions import BaseFunction

from posterity._core.lowering import BriefLowering

_compiled: dict[tuple[Any, ...], Any] = {}
_signatures: dict[tuple[Any, ...], Any] = {}
_find_signature = BaseFunction.get_call_type


class _UntimedPasses(PassManager):
    def _runPass(self, index: int, step: Any, state: Any) -> None:
        """Numba would also spell out every argument's type, for a log that nobody reads."""
        step = BriefLowering() if type(step) is NativeLowering else step
        step.analysis = self._analysis
        step.run_pass(state)


class _QuickCompiler(Compiler):
    def define_pipelines(self) -> list[PassManager]:
        pipelines = super().define_pipelines()
        for pipeline in pipelines:
            pipeline.__class__ = _UntimedPasses
        return pipelines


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


class LinkOnlyCompiler(_QuickCompiler):
    """For a function that only compiled code calls."""

    def compile_extra(self, func: Any) -> Any:
        # Numba asks again for each set of options among the callers, though ours do not vary.
        key = func, tuple(self.state.args), self.state.flags
        if key not in _compiled:
            self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), func.__name__)
            _compiled[key] = super().compile_extra(func)
        return _compiled[key]._replace(metadata={})  # each caller files its timings there


class _OptimisedOnceLibrary(JITCodeLibrary):
    """Numba's two earlier rounds serve to prune reference counts, of which there are none here."""

    _optimize_functions = _LinkOnlyLibrary._optimize_functions

    def add_ir_module(self, module: Any) -> None:
        if module.name == "wrapper":  # it unpacks the arguments once a call, in a lot of code
            for function in module.functions:
                if function.blocks:
                    function.attributes |= {"noinline", "optnone"}
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class EntryCompiler(_QuickCompiler):
    """For a function that Python calls."""

    def compile_extra(self, func: Any) -> Any:
        if not func.allocates:
            self.state.library = _OptimisedOnceLibrary(self.state.targetctx.codegen(), "entry")
            self.state.library.enable_object_caching()
        with _shortcuts_in_numba(), _collection_paused():
            return super().compile_extra(func)


def _remembered_signature(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
    """Numba tries every overload of an operator again at each use."""
    key = function, tuple(arguments)
    if not keywords and key in _signatures:
        return _signatures[key]
    signature = _find_signature(function, context, arguments, keywords)
    is_built_in = function.get_impl_key(signature) is function.typing_key  # so no option alters it
    if is_built_in and not keywords:
        _signatures[key] = signature
    return signature


@contextlib.contextmanager
def _shortcuts_in_numba() -> Iterator[None]:
    """Only link Numba's own functions too, such as `max`. Its lock keeps other threads out."""
    usual, usual_search = jit_registry[CPU], BaseFunction.get_call_type
    linking = functools.partial(usual, pipeline_class=LinkOnlyCompiler, no_cfunc_wrapper=True)
    jit_registry.update({CPU: linking})
    BaseFunction.get_call_type = _remembered_signature
    try:
        yield
    finally:
        jit_registry.update({CPU: usual})
        BaseFunction.get_call_type = usual_search


@contextlib.contextmanager
def _collection_paused() -> Iterator[None]:
    """Collecting garbage would take a sixth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
