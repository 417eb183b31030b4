import troupe


class Greeter(troupe.Actor):
    def greet(self, name: str) -> str:
        return f"hello {name}, from rank {self.node.rank}"


with troupe.start(2) as node:
    greeter = node.spawn(Greeter, rank=1)
    print(greeter.greet("world").get())
