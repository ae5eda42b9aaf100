"""Adam-mini in one pass over memory, for whole float32 weights on a CPU. It is the arithmetic of `update`, fused.

Separate torch operations each wait for their own stream of memory, and so cannot beat a fused AdamW although they
move fewer bytes. Numba brings its own LLVM, so this needs no compiler on the machine.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.extending import intrinsic


class Buffers(NamedTuple):
    """The addresses of one weight's float32 data, and its shape as a matrix with one second moment for each row."""

    values: int
    gradient: int
    momentum: int
    second_moment: int
    rows: int
    width: int


class Scalars(NamedTuple):
    """One weight's hyperparameters for this step. The last three come from `Weight.coefficients`."""

    one_minus_beta1: float
    one_minus_beta2: float
    eps: float
    decay: float
    step_size: float


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    """Cast an integer address to a float32 pointer, in compiled code."""
    pointer_type = numba.types.CPointer(numba.float32)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return pointer_type(address), generate_code


# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
@numba.njit(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def _update_rows(buffers: Any, scalars: Any, thread: int, threads: int) -> None:
    """Update this thread's share of the rows of every weight. The two arrays hold `Buffers` and `Scalars` as rows."""
    for index in range(len(buffers)):
        values_address, gradient_address, momentum_address, second_moment_address, rows, width = buffers[index]
        values = numba.carray(_pointer(values_address), (rows, width))
        gradient = numba.carray(_pointer(gradient_address), (rows, width))
        momentum = numba.carray(_pointer(momentum_address), (rows, width))
        second_moment = numba.carray(_pointer(second_moment_address), (rows,))
        one_minus_beta1, one_minus_beta2, eps, decay, step_size = scalars[index]
        share = (thread + index) % threads  # Rotated, so that the odd row does not always fall to one thread.
        start, stop = rows * share // threads, rows * (share + 1) // threads
        if start == stop:
            continue
        squares = np.float32(0)
        for column in range(width):
            squares += gradient[start, column] * gradient[start, column]
        for row in range(start, stop):
            second_moment[row] += one_minus_beta2 * (squares / np.float32(width) - second_moment[row])
            scale = step_size / (np.sqrt(second_moment[row]) + eps)
            p, g, m = values[row], gradient[row], momentum[row]
            # The next row's squares are summed meanwhile, which keeps all three streams from memory flowing.
            next_g = gradient[min(row + 1, stop - 1)]
            squares = np.float32(0)
            for column in range(width):
                squares += next_g[column] * next_g[column]
                new_momentum = m[column] + one_minus_beta1 * (g[column] - m[column])
                m[column] = new_momentum
                p[column] = decay * p[column] - scale * new_momentum


def update(buffers: Sequence[Buffers], scalars: Sequence[Scalars]) -> None:
    """Take one step for each of some weights, on as many threads as torch uses."""
    buffer_table = np.array(buffers, np.int64)
    scalar_table = np.array(scalars, np.float32)
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        others = [
            pool.submit(_update_rows, buffer_table, scalar_table, thread, threads) for thread in range(1, threads)
        ]
        _update_rows(buffer_table, scalar_table, 0, threads)
        for other in others:
            other.result()
