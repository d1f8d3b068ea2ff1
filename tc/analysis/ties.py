"""Classes of things that have been tied together, such as the axes that statements share."""

from __future__ import annotations

from collections.abc import Hashable


class UnionFind:
    def __init__(self) -> None:
        self.parent: dict[Hashable, Hashable] = {}

    def find(self, item: Hashable) -> Hashable:
        while (up := self.parent.setdefault(item, item)) != item:
            self.parent[item] = item = self.parent[up]
        return item

    def tie(self, a: Hashable, b: Hashable) -> None:
        self.parent[self.find(a)] = self.find(b)
