"""Hands memory that is no longer needed back to Linux."""

import ctypes
import mmap
import os
import platform
from pathlib import Path

import numpy as np

_PAGE_MAP = Path("/proc/self/pagemap")  # 64 bits for each page
_OF_FILE = 1 << 61  # unset once the process has written to its own copy


def release_mapped(address: int, size: int) -> None:
    """Pages of a file stay until all of it is closed. These go if it holds them all, so a reader loses nothing."""
    first, stop = -(-address // mmap.PAGESIZE), (address + size) // mmap.PAGESIZE
    if first >= stop or not os.access(_PAGE_MAP, os.R_OK):
        return
    with _PAGE_MAP.open("rb", buffering=0) as page_map:
        pages = np.frombuffer(os.pread(page_map.fileno(), 8 * (stop - first), 8 * first), np.uint64)
    if len(pages) == stop - first and (pages & np.uint64(_OF_FILE)).all():
        start, length = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t((stop - first) * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)


def release_freed() -> None:
    """glibc keeps freed memory in its heap, where a slightly larger tensor does not fit."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
