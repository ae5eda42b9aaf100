"""Adam-mini in one pass over memory, for whole float32 weights on a CPU. It is the arithmetic of `update`, fused.

Separate torch operations each wait for their own stream of memory, and so cannot beat a fused AdamW although they
move fewer bytes. Numba brings its own LLVM, so this needs no compiler on the machine.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    pointer = numba.types.CPointer(numba.float32)
    return pointer(address), lambda context, builder, _, given: builder.inttoptr(
        given[0], context.get_value_type(pointer)
    )


# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
@numba.njit(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def _update_rows(places: Any, numbers: Any, part: int, parts: int) -> None:
    for index in range(len(places)):
        rows, width = places[index, 4], places[index, 5]
        values = numba.carray(_pointer(places[index, 0]), (rows, width))
        gradient = numba.carray(_pointer(places[index, 1]), (rows, width))
        momentum = numba.carray(_pointer(places[index, 2]), (rows, width))
        second_moment = numba.carray(_pointer(places[index, 3]), (rows,))
        gain1, gain2, eps, decay, rate = numbers[index]
        turn = (part + index) % parts  # Rotated, so that the odd row does not always fall to one thread.
        first, last = rows * turn // parts, rows * (turn + 1) // parts
        squares = np.float32(0)
        for column in range(width if first < last else 0):
            squares += gradient[first, column] * gradient[first, column]
        for row in range(first, last):
            second_moment[row] += gain2 * (squares / np.float32(width) - second_moment[row])
            scale = rate / (np.sqrt(second_moment[row]) + eps)
            # The next row's squares are summed meanwhile, which keeps all three streams from memory flowing.
            p, g, m, ahead = values[row], gradient[row], momentum[row], gradient[min(row + 1, last - 1)]
            squares = np.float32(0)
            for column in range(width):
                squares += ahead[column] * ahead[column]
                moved = m[column] + gain1 * (g[column] - m[column])
                m[column] = moved
                p[column] = decay * p[column] - scale * moved


def update(places: list[tuple[int, ...]], numbers: Sequence[tuple[float, ...]]) -> None:
    """Take one step for each of some weights, on as many threads as torch uses.

    `places` has the addresses of a weight, its gradient, its momentum and its second moments, then its rows and width.
    `numbers` has 1 - beta1, 1 - beta2, and then eps, decay and rate as `Weight.coefficients` gives them.
    """
    tables, parts = (np.array(places, np.int64), np.array(numbers, np.float32)), torch.get_num_threads()
    with ThreadPoolExecutor(parts) as threads:
        others = [threads.submit(_update_rows, *tables, part, parts) for part in range(1, parts)]
        _update_rows(*tables, 0, parts)
        for other in others:
            other.result()
