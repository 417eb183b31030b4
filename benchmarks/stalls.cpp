// What waiting costs, and how soon a death is known: troupe run -n 3 -- bench_stalls

#include <troupe/actors/collectives/group.hpp>

#include <fmt/format.h>

#include <csignal>
#include <ctime>
#include <thread>

int main() {
  using namespace std::chrono_literals;
  using seconds = std::chrono::duration<double>;
  auto node = troupe::node::join();
  troupe::group world{node};
  const bool victim = world.rank() == world.size() - 1;
  std::vector<float> values(1 << 22);

  const troupe::time_point start = node.now();
  const std::clock_t used = std::clock();
  node.sleep(victim ? 3s : 0s);
  world.barrier();
  const double share =
      static_cast<double>(std::clock() - used) / CLOCKS_PER_SEC / seconds{node.now() - start}.count();

  std::array death{
      (node.now() + 200ms).time_since_epoch().count()};  // All processes of a host share the clock.
  world.broadcast(death, 0);
  const troupe::time_point due{troupe::duration{death[0]}};
  const std::jthread killer{[&] {
    if (victim) {
      std::this_thread::sleep_until(due);
      std::ignore = std::raise(SIGKILL);
    }
  }};
  try {
    while (true) {
      world.allreduce(values);
    }
  } catch (const troupe::error&) {
    const seconds heard = node.now() - due;
    world = world.shrink();
    world.allreduce(values);
    fmt::print(R"({{"core_share": {}, "heard": {}, "resumed": {}}})"
               "\n",
               share, heard.count(), seconds{node.now() - due}.count());
  }
  node.recovered(node.size() - 1);
}
