// The simulated cluster beneath `troupe.testing`.

#include <troupe/assembly/start_node.hpp>
#include <troupe/python/native/bindings.hpp>
#include <troupe/runtime/testing/cluster.hpp>
#include <troupe/runtime/testing/simulator/simulation.hpp>

namespace troupe::python {
namespace {

using testing::cluster;
using held_cluster = held<cluster>;

duration length_of(std::optional<double> seconds) {
  return to_duration(seconds).value_or(testing::forever);
}

testing::random_faults read_faults(nb::handle given) {
  const auto count = [given](const char* name) { return field<int>(given, name); };
  const auto time = [given](const char* name) { return to_duration(field<double>(given, name)); };
  return {count("delays"),  count("partitions"), count("freezes"),      count("broken_links"),
          count("crashes"), count("restarts"),   count("terminations"), count("failed_writes"),
          time("after"),    time("until"),       time("longest")};
}

held_cluster make_cluster(nb::handle given) {
  const testing::cluster_options options{
      .nodes = field<int>(given, "nodes"),
      .seed = field<std::optional<std::uint64_t>>(given, "seed"),
      .faults = read_faults(given.attr("faults")),
      .failure_timeout = length_of(field<std::optional<double>>(given, "failure_timeout")),
      .max_events = field<std::int64_t>(given, "max_events"),
      .shared_memory = field<bool>(given, "shared_memory"),
      .nodes_per_host = field<int>(given, "nodes_per_host")};
  note_join();
  return held_cluster{without_gil([&] { return std::make_shared<cluster>(options); })};
}

/// Gives the text of the failure, if there is one.
nb::bytes run(const held_cluster& self, nb::handle program) {
  const std::string text = self.use([program](cluster& own) -> std::string {
    try {
      own.run([program] { in_python([&] { program(cluster::rank_of_thread()); }); });
      return {};
    } catch (const testing::failure& failed) {
      return failed.what();
    }
  });
  return nb::bytes{text.data(), text.size()};
}

template <class... Arguments>
auto calling(void (cluster::*fault)(Arguments...)) {
  return [fault](const held_cluster& self, Arguments... arguments) {
    self.use([&](cluster& own) { (own.*fault)(arguments...); });
  };
}

void bind_lasting_faults(nb::class_<held_cluster>& bound) {
  using nb::arg;
  using seconds = std::optional<double>;
  bound
      .def(
          "freeze",
          [](const held_cluster& self, int rank, seconds length) {
            self.use([&](cluster& own) { own.freeze(rank, length_of(length)); });
          },
          arg(), arg().none())
      .def(
          "partition",
          [](const held_cluster& self, const std::vector<int>& ranks, seconds length) {
            self.use([&](cluster& own) { own.partition(ranks, length_of(length)); });
          },
          arg(), arg().none())
      .def(
          "delay",
          [](const held_cluster& self, int first, int second, double extra, seconds length) {
            self.use([&](cluster& own) { own.delay(first, second, to_duration(extra), length_of(length)); });
          },
          arg(), arg(), arg(), arg().none())
      .def("stall_disk", [](const held_cluster& self, int rank, double length) {
        self.use([&](cluster& own) { own.stall_disk(rank, to_duration(length)); });
      });
}

}  // namespace

void bind_cluster(nb::module_& module) {
  module.def("make_cluster", make_cluster);
  module.def("seed_from_environment", testing::seed_from_environment);
  module.def("is_simulated", [] { return static_cast<bool>(join_override()); });
  nb::class_<held_cluster> bound{module, "Cluster"};
  bind_lasting_faults(bound);
  bound.def("run", run)
      .def("at",
           [](const held_cluster& self, double seconds, nb::object action) {
             self.use([&, kept = keep(std::move(action))](cluster& own) {
               own.at(to_duration(seconds), [kept] { in_python([&] { kept_object(kept)(); }); });
             });
           })
      .def("crash", calling(&cluster::crash))
      .def("spare_rank_0", calling(&cluster::spare_rank_0))
      .def("restart", calling(&cluster::restart))
      .def("terminate", calling(&cluster::terminate))
      .def("break_link", calling(&cluster::break_link))
      .def("fail_writes", calling(&cluster::fail_writes))
      .def("is_unwinding", [](const held_cluster& self) { return self.with_gil().is_unwinding(); })
      .def("state",
           [](const held_cluster& self) {
             const cluster& own = self.with_gil();
             return std::tuple{own.seed(), std::chrono::duration<double>{own.elapsed()}.count(),
                               own.trace_hash()};
           })
      .def("report", [](const held_cluster& self) {
        const std::string text = self.with_gil().report();
        return nb::bytes{text.data(), text.size()};
      });
}

}  // namespace troupe::python
