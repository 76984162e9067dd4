"""A bounded cache of answers that go out of date."""

from collections import OrderedDict
from typing import Generic, TypeVar

import trio

K = TypeVar("K")
V = TypeVar("V")


class Cache(Generic[K, V]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[K, tuple[V, float]] = OrderedDict()

    def get(self, key: K) -> V | None:
        item = self._items.get(key)
        return item[0] if item and trio.current_time() < item[1] else None

    def last_known(self, key: K) -> V | None:
        item = self._items.get(key)
        return item[0] if item else None

    def put(self, key: K, value: V, lifetime: float) -> None:
        self._items[key] = (value, trio.current_time() + lifetime)
        self._items.move_to_end(key)
        if len(self._items) > self._capacity:
            self._items.popitem(last=False)

    def forget(self, key: K) -> None:
        self._items.pop(key, None)
