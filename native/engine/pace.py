"""Sizes slices of work by the time they take on this machine."""


class Pace:
    def __init__(self, seconds: float, fewest: int, most: int) -> None:
        self._seconds, self._fewest, self._most = seconds, fewest, most
        self.tokens = min(fewest, most)

    def record(self, tokens: int, seconds: float) -> None:
        # A slice that was short and fast says nothing about a full one.
        if tokens < self.tokens and seconds < self._seconds:
            return
        fitting = int(tokens * self._seconds / max(seconds, 1e-6))
        self.tokens = min(self._most, 2 * self.tokens, max(self._fewest, fitting))
