"""Group prompts into batches that fit a KV cache."""

from collections.abc import Mapping


def by_length(lengths: Mapping[int, int], limits: Mapping[int, int], max_seq_len: int, rows: int) -> list[list[int]]:
    """Return the prompts' numbers, the longest first. The cache has room for so many `rows` of `max_seq_len`.

    `lengths` has the tokens in each prompt, and `limits` the most in its answer.
    """

    def has_room(batch: list[int], number: int) -> bool:
        # All rows are padded to the longest prompt, and run for as long as any may.
        length = lengths[batch[0]] + limits[number]
        return length <= max_seq_len and (len(batch) + 1) * length <= rows * max_seq_len

    batches: list[list[int]] = []
    for number in sorted(lengths, key=lambda number: -lengths[number]):
        if batches and has_room(batches[-1], number):
            batches[-1].append(number)
        else:
            batches.append([number])
    return batches
