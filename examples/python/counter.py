import troupe


class Counter(troupe.Actor):
    count = 0

    def add(self, amount: int) -> int:
        self.count += amount
        return self.count


with troupe.start(3) as node:  # This process is rank 0, and starts two more.
    counters = node.spawn_group(Counter)  # One on each rank.
    print(counters[1].add(1).get())
    print(counters.add(5).get())
