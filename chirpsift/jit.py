"""The numba decorators."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import extending, njit
from numba.core.runtime import rtsys

from chirpsift.caches import get_cache_path

FAST_MATH: dict[str, Any] = {"fastmath": True, "error_model": "numpy"}
# Without the numba runtime a function has no reference-counting overhead, and cannot allocate arrays.
NO_RUNTIME: dict[str, Any] = FAST_MATH | {"_nrt": False}
_NO_WRAPPER: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
intrinsic: Callable[[Callable], Any] = extending.intrinsic  # numba's annotation requires the typing context in calls


def compile_with_cache(**options: Any) -> Callable[[Callable], Callable]:
    """njit(cache=True, **options), also if both the installation and the home directory are read-only.

    numba watches only a function's own file. Its cache file is named after the function, so a checksum in that name
    extends the invalidation to the files of the compiled functions that its module imports.
    """

    def decorate(function: Callable) -> Callable:
        paths = sorted(set(_find_kernel_files(function.__globals__)) - {function.__code__.co_filename})
        function.__qualname__ += f"_{sum(map(_compute_checksum, paths)):x}"
        try:
            return _configure_cache(njit(cache=True, **options)(function))
        except RuntimeError:  # numba found no writable directory. It reads CACHE_DIR only while decorating
            config: Any = numba.config  # its attributes are set at run time
            previous_directory, config.CACHE_DIR = config.CACHE_DIR, str(get_cache_path("numba"))
            try:
                return _configure_cache(njit(cache=True, **options)(function))
            finally:
                config.CACHE_DIR = previous_directory

    return decorate


def _configure_cache(dispatcher: Any) -> Callable:
    """Load cached code without importing numba's compiler, which takes 0.7 s, and continue if saving it fails."""
    function_cache = getattr(dispatcher, "_cache", None)  # private, so numba's behaviour remains if it is renamed
    if function_cache is None or not hasattr(function_cache, "_load_overload"):
        return dispatcher

    def load_overload(signature: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return function_cache._load_overload(signature, target_context)

    def save_overload(signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk costs another compilation, not the analysis
            function_cache._save_overload(signature, compiled)

    function_cache.load_overload, function_cache.save_overload = load_overload, save_overload
    return dispatcher


def compile_kernel(function: Callable) -> Callable:
    """For a function that Python calls. It is cached, releases the GIL and cannot allocate arrays."""
    return compile_with_cache(**NO_RUNTIME, nogil=True, no_cfunc_wrapper=True)(function)


def compile_function(function: Callable) -> Callable:
    """As `compile_inline`, for a function that is too long to be worth inlining."""
    return njit(**NO_RUNTIME, **_NO_WRAPPER)(function)


def compile_inline(function: Callable) -> Callable:
    """For a function that only kernels call. Calling it from Python crashes the interpreter."""
    return njit(**NO_RUNTIME, **_NO_WRAPPER, forceinline=True)(function)


def _find_kernel_files(namespace: dict[str, Any]) -> Iterator[str]:
    """The files of the compiled functions and intrinsics in a module's `namespace`, and of those that they import."""
    modules = {}
    for value in namespace.values():
        if type(value).__module__.startswith("numba.") and (function := getattr(value, "__wrapped__", None)):
            modules[function.__code__.co_filename] = function.__globals__
    for path, module_namespace in modules.items():
        yield path
        if module_namespace is not namespace:
            yield from _find_kernel_files(module_namespace)


@cache
def _compute_checksum(path: str) -> int:
    return zlib.crc32(Path(path).read_bytes())
