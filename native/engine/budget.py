"""How much the engine may evaluate while nobody waits for it."""

import psutil

# Tokens for each token of a prompt. What is not spent is kept for up to this many requests.
_ALLOWANCE = 2
_REQUESTS_SAVED = 3


class Budget:
    def __init__(self, most_seconds: float | None) -> None:
        """`most_seconds` also limits the work after each request, in place of the battery."""
        self._most_seconds, self._seconds = most_seconds, 0.0
        self._tokens = self.spent_tokens = self.asked_tokens = 0

    def earn(self, prompt_tokens: int) -> None:
        allowance = _ALLOWANCE * prompt_tokens
        most = max(self._tokens, _REQUESTS_SAVED * allowance)
        self._tokens, self._seconds = min(most, self._tokens + allowance), 0
        self.asked_tokens += prompt_tokens

    def spend(self, tokens: int, seconds: float) -> None:
        self._tokens = max(0, self._tokens - tokens)
        self.spent_tokens += tokens
        self._seconds += seconds

    @property
    def has_time(self) -> bool:
        return self._most_seconds is None or self._seconds < self._most_seconds

    @property
    def tokens(self) -> int:
        return self._tokens if self.has_time else 0

    @property
    def spares_battery(self) -> bool:
        battery = psutil.sensors_battery() if self._most_seconds is None else None
        return battery is not None and battery.power_plugged is False

    @property
    def summary(self) -> str:
        text = f"{self.spent_tokens:,} tokens"
        return text + "; on battery, it reads only what keeps replies right" * self.spares_battery
