"""Hands memory that is mapped from a file back to Linux, which otherwise keeps it until the whole file is closed."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np

_PAGE_MAP = Path("/proc/self/pagemap")  # 64 bits for each page
_OF_FILE = 1 << 61  # unset once the process has written to its own copy


def release_mapped(address: int, size: int) -> None:
    """Only if the file holds all of it, so that nothing changes for whoever reads it again."""
    first, stop = -(-address // mmap.PAGESIZE), (address + size) // mmap.PAGESIZE
    if first >= stop or not os.access(_PAGE_MAP, os.R_OK):
        return
    with _PAGE_MAP.open("rb", buffering=0) as page_map:
        pages = np.frombuffer(os.pread(page_map.fileno(), 8 * (stop - first), 8 * first), np.uint64)
    if len(pages) == stop - first and (pages & np.uint64(_OF_FILE)).all():
        start, length = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t((stop - first) * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)
