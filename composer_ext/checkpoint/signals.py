"""Turn SIGTERM and Ctrl-C into a request to stop, which the ranks act on together later."""

import signal
import threading
from types import FrameType
from typing import Any

EXIT_CODE = 143


class StopRequest:
    def __init__(self) -> None:
        self.made = False
        self._interrupted = False
        self._previous: dict[int, Any] = {}

    def listen(self) -> None:
        self.made = self._interrupted = False
        if threading.current_thread() is threading.main_thread() and not self._previous:
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._handle)

    def stop_listening(self) -> None:
        if threading.current_thread() is threading.main_thread():
            while self._previous:
                number, handler = self._previous.popitem()
                signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        # Only a second Ctrl-C stops the run at once. Launchers follow the first with a SIGTERM of their own.
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt
        self.made = True
        if number == signal.SIGINT:
            self._interrupted = True
