"""Hints to glibc's allocator. Elsewhere they do nothing."""

import ctypes
import gc
import platform


def keep_freed_memory() -> None:
    """Stop glibc from unmapping every large tensor that is freed, only to fault the next one in page by page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**27)


def return_freed_memory() -> None:
    """Hand what has been freed back to the system."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
