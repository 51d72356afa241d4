"""A limited amount of room, shared fairly between tenants. Each API key is a tenant."""

from collections import Counter


class Shares:
    """A tenant may use all the room that is free, and is always owed an equal share with those that hold some.

    Nothing is taken back. A tenant that claims its share when no room is free goes over the limit instead, and
    those that hold more than theirs are refused until the total is under it again.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self._held: Counter[str] = Counter()

    def has_room(self, tenant: str, amount: int) -> bool:
        if tenant not in self._held or self.total + amount <= self.limit:
            return True
        return self._held[tenant] + amount <= self.limit / len(self._held)

    def add(self, tenant: str, amount: int) -> None:
        """A negative amount gives room back."""
        self.total += amount
        self._held[tenant] += amount
        if not self._held[tenant]:
            del self._held[tenant]
