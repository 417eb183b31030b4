// Plain CAF over its own TCP, between two processes: bench_caf IN_FLIGHT SECONDS POLICY
//
// It prints the microseconds that pass for each call, as a line of JSON.

#include <caf/all.hpp>
#include <caf/io/all.hpp>
#include <sys/wait.h>
#include <unistd.h>

#include <iostream>

namespace {

using std::chrono::steady_clock;
using adder = caf::typed_actor<caf::replies_to<std::int64_t>::with<std::int64_t>>;

struct settings : caf::actor_system_config {
  explicit settings(const std::string& policy) {
    load<caf::io::middleman>();
    set("scheduler.policy", caf::atom_from_string(policy));
    set("scheduler.max-threads", 1);  // With the network's thread, that is as many as pays on few cores.
    set("middleman.workers", 0);
  }
};

void serve(const std::string& policy, int port_pipe) {
  settings config{policy};
  caf::actor_system system{config};
  const adder total = system.spawn([]() -> adder::behavior_type {
    return {[sum = std::int64_t{0}](std::int64_t added) mutable { return sum += added; }};
  });
  const std::uint16_t port = *system.middleman().publish(total, 0, "127.0.0.1");
  std::ignore = write(port_pipe, &port, sizeof port);
}

void keep_calling(caf::event_based_actor* self, const adder& total, steady_clock::time_point end,
                  std::int64_t& calls) {
  self->request(total, caf::infinite, std::int64_t{1}).then([=, &calls](std::int64_t sum) {
    calls = sum;
    if (steady_clock::now() < end) {
      keep_calling(self, total, end, calls);
    }
  });
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words{argv + 1, argv + argc};
  std::array<int, 2> ends{};
  std::ignore = pipe(ends.data());
  if (fork() == 0) {
    serve(words.at(2), ends[1]);
    return 0;
  }
  std::uint16_t port = 0;
  std::ignore = read(ends[0], &port, sizeof port);
  settings config{words.at(2)};
  caf::actor_system system{config};
  const adder total = *system.middleman().remote_actor<adder>("127.0.0.1", port);

  std::int64_t calls = 0;
  const steady_clock::time_point start = steady_clock::now();
  caf::scoped_actor{system}->wait_for(system.spawn([&](caf::event_based_actor* self) {
    for (int chain = 0; chain < std::stoi(words.at(0)); ++chain) {
      keep_calling(self, total, start + std::chrono::seconds{std::stoi(words.at(1))}, calls);
    }
  }));
  const std::chrono::duration<double, std::micro> taken = steady_clock::now() - start;
  std::cout << R"({"microseconds": )" << taken.count() / static_cast<double>(calls) << "}\n";
  caf::anon_send_exit(total, caf::exit_reason::user_shutdown);
  wait(nullptr);
}
