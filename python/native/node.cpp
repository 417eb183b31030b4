#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/python/native/bindings.hpp>
#include <troupe/runtime/node/launcher_calls.hpp>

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
      .plain_text = field<bool>(given, "plain_text")};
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

held_node join(nb::handle given) {
  const node_options options = read_node_options(given);
  note_join();
  return held_node{without_gil([&] {
    auto joined = std::make_shared<node>(node::join(options));
    const device_manager devices{*joined, {.operators = all_operators()}};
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
    home.leave();
  });
}

}  // namespace

void bind_node(nb::module_& module) {
  module.def("join", join);
  nb::class_<held_node>(module, "Node")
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
