// Calls an actor in another process, one call at a time: troupe run -n 2 -- bench_calls WINDOWS SECONDS
//
// For each window it prints the median round trip, and the resident memory of both processes, as a line of
// JSON. With a third word, an actor keeps that many calls in flight, and it prints the time for each.

#include <troupe/runtime/supervision.hpp>

#include "timing.hpp"

#include <benchmarks/calls.pb.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

namespace bench {
namespace {

using troupe::message;

struct counter {
  using interface = troupe::actor<troupe::takes<Count, Count>>;
  using arguments = Count;

  counter(troupe::actor_context& /*self*/, const message<Count>& start) : total{start} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<Count>& added) {
      total.body.set_value(total.body.value() + added.body.value());
      return total;
    }};
  }

  message<Count> total;
};

/// Keeps a number of calls in flight until it is time to end. Then it answers with how many there were.
struct caller {
  using interface = troupe::actor<troupe::takes<Count, Count>>;

  caller(troupe::actor_context& context, counter::interface callee, troupe::time_point until)
      : self{context}, remote{std::move(callee)}, end{until} {
    one.body.set_value(1);
  }

  interface::behavior_type make_behavior() {
    return {[this](const message<Count>& in_flight) {
      done = troupe::deferred<Count>{self};
      for (; chains < in_flight.body.value(); ++chains) {
        keep_calling();
      }
      return troupe::later<Count>;
    }};
  }

  void keep_calling() {
    troupe::call_async(self, remote, one).then(self, [this](const message<Count>& total) {
      if (self.node().now() < end) {
        keep_calling();
      } else if (--chains == 0) {
        done.reply(total);
      }
    });
  }

  troupe::actor_context& self;
  counter::interface remote;
  troupe::time_point end;
  message<Count> one;
  troupe::deferred<Count> done;
  std::int64_t chains = 0;
};

void measure_many(troupe::node& node, std::chrono::seconds length, int in_flight) {
  message<Count> chains;
  chains.body.set_value(in_flight);
  const auto remote = troupe::spawn_on<counter>(node, 1, {});
  const troupe::time_point start = node.now();
  const std::int64_t calls =
      troupe::call(node, troupe::spawn<caller>(node, remote, start + length), chains).body.value();
  const std::chrono::duration<double, std::micro> taken = node.now() - start;
  std::cout << fmt::format(R"({{"microseconds": {}}})", taken.count() / static_cast<double>(calls)) << '\n';
}

void measure(troupe::node& node, int windows, std::chrono::duration<double> length) {
  const std::string callee = std::to_string(
      troupe::call(node, troupe::find<counter::interface>(node, "pid"), message<Count>{}).body.value());
  const auto remote = troupe::spawn_on<counter>(node, 1, {});
  message<Count> one;
  one.body.set_value(1);
  std::vector<troupe::duration> recent(
      100'000);  // Of a fixed size, so that the measuring itself does not grow.
  std::int64_t total = 0;
  for (int window = 0; window < windows; ++window) {
    std::size_t calls = 0;
    const troupe::time_point start = node.now();
    for (troupe::time_point before = start; before - start < length; ++calls) {
      if (troupe::call(node, remote, one).body.value() != ++total) {
        throw std::logic_error{"a call was lost or repeated"};
      }
      const troupe::time_point after = node.now();
      recent[calls % recent.size()] = after - std::exchange(before, after);
    }
    const std::span taken = std::span{recent}.first(std::min(calls, recent.size()));
    std::ranges::sort(taken);
    std::cout << fmt::format(R"({{"microseconds": {}, "calls": {}, "caller_mb": {}, "callee_mb": {}}})",
                             std::chrono::duration<double, std::micro>{taken[taken.size() / 2]}.count(),
                             calls, resident_megabytes("self"), resident_megabytes(callee))
              << '\n'
              << std::flush;
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  const std::vector<std::string> words{argv + 1, argv + argc};
  auto node = troupe::node::join();
  troupe::offer<bench::counter>(node);
  if (node.rank() == 0 && words.size() > 2) {
    bench::measure_many(node, std::chrono::seconds{std::stoi(words[1])}, std::stoi(words[2]));
  } else if (node.rank() == 0) {
    bench::measure(node, std::stoi(words.at(0)), std::chrono::duration<double>{std::stod(words.at(1))});
  } else {
    troupe::message<bench::Count> pid;
    pid.body.set_value(getpid());
    troupe::give_name(node, troupe::spawn<bench::counter>(node, pid), "pid");
  }
  node.barrier();
}
