"""Group prompts into batches that fit a KV cache."""

from collections.abc import Mapping


def by_length(
    lengths: Mapping[int, int], limits: Mapping[int, int], positions: int, room: int, most_rows: int
) -> list[list[int]]:
    """Return the prompts' numbers, with those that may run longest first.

    `lengths` has the tokens in each prompt, and `limits` the most in its answer. The model has so many `positions`,
    and the cache has `room` for so many tokens.
    """

    def fits(batch: list[int]) -> bool:
        # All rows are padded to the longest prompt, and run for as long as any may.
        width = max(lengths[number] for number in batch) + limits[batch[0]]
        return width <= positions and len(batch) * width <= room and len(batch) <= most_rows

    batches: list[list[int]] = []
    for number in sorted(lengths, key=lambda number: (-limits[number], -lengths[number])):
        if batches and fits([*batches[-1], number]):
            batches[-1].append(number)
        else:
            batches.append([number])
    return batches
