"""How the ranks of a group that spans hosts divide the work between hosts."""

from collections.abc import Hashable, Sequence


class Lanes:
    """A lane is one rank from every host: the first of each, or the second, and so on.

    There are as many lanes as the smallest host has ranks. Each carries its own part of the data
    between the hosts. A rank that is in no lane is served by one on its host, in turn.
    All numbers are ranks within the group.
    """

    def __init__(self, host_of_each: Sequence[Hashable], rank: int) -> None:
        by_host: dict[Hashable, list[int]] = {}
        for member, host in enumerate(host_of_each):
            by_host.setdefault(host, []).append(member)
        self.rank, self.size = rank, len(host_of_each)
        self.hosts = list(by_host.values())
        self.near = by_host[host_of_each[rank]]  # the ranks on this host
        self.count = min(map(len, self.hosts))
        # For each lane and then for each host: the ranks that it serves there.
        self.served = [[host[n :: self.count] for host in self.hosts] for n in range(self.count)]
        place = self.near.index(rank)
        self.number = place % self.count  # of the lane that serves this rank
        self.mine = [host[place] for host in self.hosts] if place < self.count else None

    @property
    def save_bytes(self) -> bool:
        """Whether lanes cut traffic: there are several hosts, and one has several ranks."""
        return 1 < len(self.hosts) < self.size

    def in_order(self) -> list[int]:
        """All ranks, by lane and then by host."""
        return [rank for lane in self.served for ranks in lane for rank in ranks]

    def near_shares(self, each_lane: Sequence[int]) -> list[int]:
        """For each rank of this host: its lane's share, or nothing."""
        return [*each_lane, *[0] * (len(self.near) - self.count)]

    def lane_shares(self, width: int) -> list[int]:
        """`near_shares`, where each rank of the group stands for `width` values."""
        return self.near_shares([width * sum(map(len, lane)) for lane in self.served])

    def host_shares(self, width: int) -> list[int]:
        """For each host: `width` times the number of ranks that this lane serves there."""
        return [width * len(ranks) for ranks in self.served[self.number]]

    def handovers(self, width: int) -> tuple[list[int], list[int]]:
        """By rank of this host: `width` if this rank serves it, and if it serves this one."""
        places, own = range(len(self.near)), self.near.index(self.rank)
        clients = [width * (place % self.count == own) for place in places]
        return clients, [width * (place == self.number) for place in places]
