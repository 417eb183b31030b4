#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/assembly/start_node.hpp>
#include <troupe/python/native/bindings.hpp>
#include <troupe/python/native/busy_actors.hpp>
#include <troupe/python/native/futures.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/node/job_view.hpp>
#include <troupe/runtime/node/launcher_calls.hpp>
#include <troupe/runtime/os/os_environment.hpp>
#include <troupe/runtime/settings/settings.hpp>

#include <cstdlib>

namespace troupe::python {
namespace {

node_options read_node_options(nb::handle given) {
  node_options options{
      .topology = choice<topology>("topology", field<std::string>(given, "topology"), {"peers", "star"}),
      .listen = field<std::string>(given, "listen"),
      .token = field<std::string>(given, "token"),
      .token_file = field<std::string>(given, "token_file"),
      .tls = field<std::string>(given, "tls"),
      .ports = field<std::string>(given, "ports"),
      .connect_timeout = seconds_field(given, "connect_timeout"),
      .failure_timeout = seconds_field(given, "failure_timeout"),
      .metrics = field<std::string>(given, "metrics"),
      .trace = field<std::string>(given, "trace"),
      .plain_text = field<bool>(given, "plain_text"),
      .nccl = field<std::optional<std::string>>(given, "nccl").value_or(""),
      .lane_threads = field<std::optional<int>>(given, "lane_threads")};
  options.timeout = seconds_field(given, "timeout").value_or(options.timeout);
  if (const auto lane = field<std::optional<std::string>>(given, "lane")) {
    options.lane =
        *lane == "caf" ? lane_choice::caf : choice<lane_choice>("lane", *lane, {"auto", "shm", "tcp"});
  }
  if (const auto level = field<std::optional<std::string>>(given, "log")) {
    options.log = choice<log_level>("level", *level, {"debug", "info", "warning", "error"});
  }
  return options;
}

node join_as_told(const std::vector<std::string>& pairs, const node_options& options) {
  named_values variables = process_variables();
  for (const std::string& pair : pairs) {
    variables.insert_or_assign(pair.substr(0, pair.find('=')), pair.substr(pair.find('=') + 1));
  }
  return start_node(make_os_environment(), read_settings(variables, options), options);
}

/// `variables` are NAME=VALUE, as a launcher would have set them.
held_node join(nb::handle given, const std::vector<std::string>& variables) {
  const node_options options = read_node_options(given);
  note_join();
  return held_node{without_gil([&] {
    auto joined =
        std::make_shared<node>(variables.empty() ? node::join(options) : join_as_told(variables, options));
    const device_manager devices{*joined, {.operators = all_operators()}};
    offer_python_actors(*joined);
    return joined;
  })};
}

/// Python's exit functions are not told the exit status, and the C library's are.
void hold_head_until_exit(node head) {
  struct held_head {
    node head;
    pid_t process = getpid();
  };
  const auto release = [](int status, void* given) {
    std::unique_ptr<held_head> held{static_cast<held_head*>(given)};
    if (held->process != getpid()) {
      std::ignore = held.release();
      return;
    }
    const interruption hurry{[status] { return status != 0; }};
    held.reset();
  };
  on_exit(release, new held_head{std::move(head)});
}

/// After a failure, rank 0 does not hold the job's head for the others. While Python is `exiting`, its exit
/// status will tell.
void leave(const held_node& self, bool failed, bool exiting) {
  self.use([=](node& home) {
    std::optional<interruption> hurry;
    if (failed) {
      hurry.emplace([] { return true; });
    } else if (std::optional<node> head = exiting ? take_held_head(home) : std::nullopt) {
      hold_head_until_exit(std::move(*head));
    }
    const std::jthread impatience = interrupt_busy_actors(home, std::chrono::seconds{failed ? 0 : 5});
    home.leave();
  });
}

/// It fails if that is because this node has lost the job.
future<payloads> await_departure(node& home, int rank) {
  const node_lock lock{home};
  const result<std::uint64_t> id = job_view::of(home).node_of_rank(rank);
  return (id ? await_end_async(home, agent_on(home, id.value())) : ready_future())
      .then_result([&home](const result<void>&) -> result<payloads> {
        const std::optional<error>& cause = job_view::of(home).cut_off();
        return cause ? result<payloads>{*cause} : payloads{};
      });
}

void bind_clock(nb::class_<held_node>& bound) {
  bound
      .def("is_simulated",
           [](const held_node& self) { return environment_of(self.with_gil()).process().simulated; })
      .def("now",
           [](const held_node& self) {
             return std::chrono::duration<double>{self.with_gil().now().time_since_epoch()}.count();
           })
      .def("sleep",
           [](const held_node& self, double seconds) {
             self.use([length = to_duration(seconds)](node& home) { home.sleep(length); });
           })
      .def("random_number",
           [](const held_node& self) { return self.use(std::mem_fn(&node::random_number)); });
}

}  // namespace

void bind_node(nb::module_& module) {
  module.def("join", join);
  nb::class_<held_node> bound{module, "Node"};
  bind_clock(bound);
  bound
      .def("await_departure",
           [](const held_node& self, int rank) {
             return start_future(self, [rank](node& home) { return await_departure(home, rank); });
           })
      .def("place",
           [](const held_node& self) {
             return self.use([](node& home) {
               return std::tuple{home.rank(), home.local_rank(), home.size(), home.address()};
             });
           })
      .def("members", [](const held_node& self) { return self.use(std::mem_fn(&node::members)); })
      .def("barrier", [](const held_node& self) { self.use(std::mem_fn(&node::barrier)); })
      .def("recovered",
           [](const held_node& self, int rank) { self.use([rank](node& home) { home.recovered(rank); }); })
      .def("leave", leave)
      .def("close", &held_node::close);
}

}  // namespace troupe::python
