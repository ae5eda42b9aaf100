"""Know when a job must save, so that the save ends before the scheduler's time limit does."""

import os
import time

VARIABLE = "SLURM_JOB_END_TIME"  # Seconds since 1970. Slurm sets it, and under another scheduler a script can.
_ASSUMED_BYTES_PER_SECOND = 100e6  # A busy network file system.
_SPARE_SECONDS = 30.0


class Deadline:
    def __init__(self, checkpoint_bytes: int) -> None:
        self._last_batch_end = time.time()
        self._longest_batch = 0.0
        try:
            self._end: float | None = float(os.environ[VARIABLE])
        except (KeyError, ValueError):
            self._end = None
        time_left = 0.0 if self._end is None else self._end - time.time()
        if time_left <= 0:  # The job is still here, so its limit was raised.
            self._end = None
        # Until a save has been timed there is only a guess, which must not take up all of a short job.
        self._guessed_reserve = min(_SPARE_SECONDS + checkpoint_bytes / _ASSUMED_BYTES_PER_SECOND, time_left / 2)
        self._spare = min(_SPARE_SECONDS, time_left / 2)

    def is_near(self, longest_save: float | None) -> bool:
        """Call this after each batch. Say whether one more batch might leave too little time to save."""
        now = time.time()
        self._longest_batch = max(self._longest_batch, now - self._last_batch_end)
        self._last_batch_end = now
        if self._end is None:
            return False
        # A save in the background may have to finish before the last one starts.
        reserve = self._guessed_reserve if longest_save is None else self._spare + 2 * longest_save
        return now + self._longest_batch + reserve >= self._end
