"""Shares a limited capacity fairly between tenants. Each API key is a tenant."""

from collections import Counter


class Shares:
    """A tenant may use all the free capacity, and is always entitled to an equal share among the active tenants.

    Nothing is preempted. If a tenant claims its share when nothing is free, the total goes over the limit. Tenants that
    hold more than their share are then refused until the total is under the limit again.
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
