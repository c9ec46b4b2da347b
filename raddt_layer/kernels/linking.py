"""Optimising each kernel once.

numba optimises every function that it compiles and makes machine code of it, and then does both again inside each of
its callers. A subroutine never runs by itself, so here it stays LLVM's intermediate code until a kernel links it in.
"""

import gc
from typing import Any

from numba.core import codegen, compiler


class _UnfinishedLibrary(codegen.JITCodeLibrary):
    """Code that can be linked into another library, but not run."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class KernelCompiler(compiler.Compiler):
    """The `pipeline_class` of an entry point. It pauses the garbage collector, which would take a tenth of its time."""

    def compile_extra(self, function: Any) -> Any:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


class SubroutineCompiler(compiler.Compiler):
    """The `pipeline_class` of a function that only compiled code calls."""

    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx
        self.state.library = _UnfinishedLibrary(context.codegen(), function.__qualname__)
        self.state.flags.no_compile = True
        compiled = super().compile_extra(function)
        key: Any = [].copy  # callers look a function up by its entry point, for which any new built-in can stand in
        context.insert_user_function(key, compiled.fndesc, [compiled.library])
        return compiled._replace(entry_point=key)
