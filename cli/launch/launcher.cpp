#include <troupe/cli/launch/launcher.hpp>
#include <troupe/runtime/node_core.hpp>
#include <troupe/runtime/os/os_environment.hpp>

#include <sys/resource.h>

namespace troupe::cli {
namespace {

node start_head(int size, lane_choice lane) {
  // Each member has two descriptors for each other one, and the usual soft limit is 1,024.
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur =
        std::min<rlim_t>(limit.rlim_max, std::max<rlim_t>(limit.rlim_cur, 1024 + (8 * rlim_t(size))));
    setrlimit(RLIMIT_NOFILE, &limit);
  }
  const auto home = make_os_environment();
  const std::string made_up = fmt::format("{:016x}{:016x}{:016x}", home->random_number(),
                                          home->random_number(), home->random_number());
  return node_core::start(home, {.address = "127.0.0.1:0",
                                 .secret = secret_from_environment().value_or(made_up),
                                 .rank = launcher_rank,
                                 .size = size,
                                 .lane = lane});
}

}  // namespace

launcher::launcher(int size, lane_choice lane) : head_{start_head(size, lane)} {}

// The children go first: the head would wait for them to take its goodbye.
launcher::~launcher() {
  children_.kill_all();
}

const std::string& launcher::address() const {
  return node_core::of(head_).job().address;
}

pid_t launcher::start(int rank, child_command command) {
  std::ranges::move(node_core::of(head_).job().variables_for(rank), std::back_inserter(command.variables));
  return children_.start(rank, command);
}

child_event launcher::next_event(std::optional<duration> limit) {
  child_event event = children_.next_event(limit);
  if (const auto* ended = std::get_if<child_exit>(&event)) {
    node_core::of(head_).report_exit(ended->rank, ended->pid, "it " + ended->how());
  }
  return event;
}

proto::Departures launcher::departures() {
  return node_core::of(head_).departures();
}

}  // namespace troupe::cli
