"""Freed memory stays resident only while there is room for it."""

import ctypes
import subprocess
import sys

import pytest

# In a new process, whose heap has no holes for the blocks to fall into.
PROGRAM = """
import sys
from composer_ext import machine
from composer_ext.tensors import heap

before = machine.resident_memory()
with heap.keeping(int(sys.argv[1]) << 20):
    blocks = [b"x" * (8 << 20) for _ in range(25)]
    del blocks
    heap.trim_unless_spare()
    print((machine.resident_memory() - before) >> 20)
print((machine.resident_memory() - before) >> 20)
"""


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="It needs glibc 2.33.")
@pytest.mark.parametrize(("spare", "least", "most"), [(0, 0, 0), (100, 0, 100), (400, 200, 200)])
def test_of_200_freed_mib_no_more_stay_than_are_spare(spare, least, most):
    output = subprocess.run([sys.executable, "-c", PROGRAM, str(spare)], check=True, capture_output=True).stdout
    within, after = map(int, output.split())
    assert least - 16 < within < most + 16 and after < 16
