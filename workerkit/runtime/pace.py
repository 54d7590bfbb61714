"""How many messages to hold: enough to keep the handlers busy, no more than they soon finish."""

import math

_HORIZON = 0.1


class Pace:
    """Estimates what the next 100 ms can finish, as the lower of two measures.

    What was lately finished is the only true measure of handlers that compete for the processor.
    Slots over time per call keeps slow handlers that finish together from looking fast.
    """

    def __init__(self, slots: int, ceiling: int, now: float) -> None:
        self.slots = slots  # messages that can be in handlers at once
        self.ceiling = max(ceiling, slots)
        self.window = slots
        # Added to after every call, and folded into the fading sums by `update`.
        self.finished = 0
        self.busy = 0.0
        self._recently_finished = 0.0
        self._recently_busy = 0.0
        self._updated = now

    def update(self, now: float) -> None:
        fade = math.exp((self._updated - now) / _HORIZON)
        self._updated = now
        self._recently_finished = recent = self._recently_finished * fade + self.finished
        self._recently_busy = busy = self._recently_busy * fade + self.busy
        self.finished, self.busy = 0, 0.0
        possible = self.slots * _HORIZON * recent / busy if busy > 1e-9 else recent
        self.window = min(self.ceiling, self.slots + int(min(recent, possible)))

    def room(self, held: int) -> int:
        """How many to ask for. Nothing until half of the spare room is free, for deep batches."""
        room = self.window - held
        return room if room >= max(1, (self.window - self.slots) // 2) else 0
