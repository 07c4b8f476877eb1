"""The latest warnings and errors of the log, for those who have no terminal."""

import logging
from dataclasses import dataclass

_KEPT = 20


@dataclass(frozen=True)
class Logged:
    time: float
    text: str
    count: int


class Problems(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        # The newest first. It is replaced whole, so any thread may read it.
        self.recent: list[Logged] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        count = sum(logged.count for logged in self.recent if logged.text == text)
        others = [logged for logged in self.recent if logged.text != text]
        self.recent = [Logged(record.created, text, count + 1), *others][:_KEPT]
