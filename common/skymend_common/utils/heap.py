"""Return free heap memory to the operating system during a long run. This is a no-op without glibc."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8


def release_free_memory() -> None:
    """Call `malloc_trim`. Small long-lived records between freed frames fragment the heap by gigabytes per hour."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def use_single_arena() -> None:
    """Make all threads share one heap. Otherwise each keeps its own peak. Call this before starting threads."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)
