"""Find the tokens with which an answer goes in circles, or could begin to. Each function gives them by position."""

from collections.abc import Sequence

_RUN = 4  # Tokens.


def repeated(answer: Sequence[int]) -> dict[int, int]:
    """Return the last token of each run that has come before."""
    seen, found = set(), {}
    for last in range(_RUN - 1, len(answer)):
        run = tuple(answer[last + 1 - _RUN : last + 1])
        if run in seen:
            found[last] = answer[last]
        seen.add(run)
    return found


def needless(answer: Sequence[int], reference: Sequence[int]) -> dict[int, int]:
    """Good answers repeat too. So the first repeats are left out, as many as the reference has."""
    return dict(list(repeated(answer).items())[len(repeated(reference)) :])


def tempting(answer: Sequence[int]) -> dict[int, int]:
    """Return what followed when the same tokens last came, wherever the answer now goes on otherwise."""
    followed: dict[tuple[int, ...], int] = {}
    found = {}
    for position, token in enumerate(answer):
        contexts = [tuple(answer[start:position]) for start in range(max(0, position - _RUN + 1), position)]
        earlier = next((followed[context] for context in contexts if context in followed), token)
        if earlier != token:
            found[position] = earlier
        followed.update(dict.fromkeys(contexts, token))
    return found
