#include <troupe/actors/parameters/parameter_client.hpp>
#include <troupe/python/native/bindings.hpp>

namespace troupe::python {
namespace {

class client_binding {
public:
  client_binding(const held_node& home, nb::handle given)
      : state_{home.use(
            [options = read_options(given)](node& own) { return std::make_shared<state>(own, options); })} {}

  /// Calls `work(parameter_client&, node&)` without the GIL.
  template <class Work>
  [[nodiscard]] auto use(const Work& work) const {
    return state_.use([&](state& own) {
      const auto turn = take_turn(own.mutex);
      return work(own.client, *own.home);
    });
  }

  void close() { state_.close(); }

private:
  struct state {
    state(node& own, const client_options& options) : home{own.share()}, client{own, options} {}

    std::shared_ptr<node> home;
    parameter_client client;
    std::recursive_mutex mutex;
  };

  static client_options read_options(nb::handle given) {
    return {.addresses = field<std::vector<std::string>>(given, "addresses"),
            .ranks = field<std::vector<int>>(given, "ranks"),
            .trainer = field<std::optional<int>>(given, "trainer"),
            .trainers = field<std::optional<int>>(given, "trainers"),
            .pull_only = field<bool>(given, "pull_only"),
            .arrays_on = field<std::string>(given, "arrays_on")};
  }

  held<state> state_;
};

using pulled_loans = std::vector<std::pair<loan, std::int64_t>>;

pulled_loans lend_all(node& home, const std::vector<pulled>& all) {
  pulled_loans loans;
  for (const pulled& one : all) {
    loans.emplace_back(lend(home, one.values), one.version);
  }
  return loans;
}

nb::list pulled_to_python(const pulled_loans& loans) {
  nb::list all;
  for (const auto& [values, version] : loans) {
    all.append(nb::make_tuple(to_python(values), version));
  }
  return all;
}

/// `gradients` has the tuples (name, values, keys or None).
nb::tuple push_pull(const client_binding& self, const nb::list& gradients,
                    const std::vector<std::string>& names, double weight, const nb::dict& settings,
                    std::optional<std::int64_t> id) {
  std::vector<loan> loans;
  std::vector<gradient> given;
  for (const nb::handle entry : gradients) {
    gradient& added = given.emplace_back(name_in(entry[0]), loans.emplace_back(borrow(entry[1])).view);
    if (!entry[2].is_none()) {
      added.keys = key_span::of(loans.emplace_back(borrow(entry[2])).view);
    }
  }
  push_options options{.weight = weight, .id = id};
  for (const auto& [group, changes] : settings) {
    options.settings.push_back({name_in(group), read_arguments(changes)});
  }
  const auto [outcome, values] = self.use([&](parameter_client& client, node& home) {
    const round_trip made = client.push_pull(given, names, options);
    loans.clear();
    return std::pair{made.outcome, lend_all(home, made.parameters)};
  });
  return nb::make_tuple(nb::make_tuple(outcome.weight, outcome.norm, outcome.skipped),
                        pulled_to_python(values));
}

void bind_tables(nb::class_<client_binding>& type) {
  type.def("pull_rows",
           [](const client_binding& self, const nb::list& given) {
             return pulled_to_python(self.use([requests = row_requests{given}](auto& client, node& home) {
               return lend_all(home, client.pull_rows(requests.all));
             }));
           })
      .def("keys",
           [](const client_binding& self, const std::string& table) {
             return to_python(
                 self.use([&](auto& client, node& home) { return lend(home, client.keys(table)); }));
           })
      .def("load_rows",
           [](const client_binding& self, const std::string& table, nb::handle keys, nb::handle values) {
             self.use([&table, listed = borrow(keys), rows = borrow(values)](auto& client, node&) {
               client.load_rows(table, key_span::of(listed.view), rows.view);
             });
           })
      .def("remove_rows",
           [](const client_binding& self, const std::string& table, nb::handle keys) {
             self.use([&table, listed = borrow(keys)](auto& client, node&) {
               client.remove_rows(table, key_span::of(listed.view));
             });
           })
      .def("refresh", [](const client_binding& self) {
        return self.use([](auto& client, node&) { return client.refresh(); });
      });
}

void bind_initialising(nb::class_<client_binding>& type) {
  type.def("begin_init",
           [](const client_binding& self) {
             return self.use([](auto& client, node&) { return client.begin_init(); });
           })
      .def(
          "init",
          [](const client_binding& self, const std::string& name, nb::handle values, nb::handle optimizer) {
            self.use([&name, memory = borrow(values), options = read_optimizer(optimizer)](
                         auto& client, node&) { client.init(name, memory.view, options); });
          },
          nb::arg(), nb::arg(), nb::arg().none())
      .def("init_table",
           [](const client_binding& self, nb::handle table) {
             self.use([options = read_table(table)](auto& client, node&) { client.init(options); });
           })
      .def("finish_init", [](const client_binding& self, nb::handle given) {
        const service_options options{
            .consistency = consistency::parse(field<std::string>(given, "consistency")),
            .clip_norm = field<std::optional<double>>(given, "clip_norm"),
            .non_finite = read_non_finite(given),
            .shard_device = field<std::string>(given, "shard_device"),
            .checkpoints = read_checkpoints(given.attr("checkpoints")),
            .copies = field<std::optional<int>>(given, "copies")};
        self.use([&](auto& client, node&) { client.finish_init(options); });
      });
}

}  // namespace

void bind_parameters(nb::module_& module) {
  module.def("serve_parameters", [](const held_node& home, bool waits) {
    home.use([waits](node& own) { waits ? serve_parameters(own) : void(serve_parameters_async(own)); });
  });
  nb::class_<client_binding> type{module, "ParameterClient"};
  bind_initialising(type);
  bind_tables(type);
  type.def(nb::init<const held_node&, nb::handle>())
      .def("push_pull", push_pull, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("pull",
           [](const client_binding& self, const std::vector<std::string>& names) {
             return pulled_to_python(
                 self.use([&](auto& client, node& home) { return lend_all(home, client.pull(names)); }));
           })
      .def("allocate",
           [](const client_binding& self, const std::string& element, const extents& shape) {
             return to_python(self.use([&](parameter_client& client, node& home) {
               return lend(home, client.allocate({parse_element_type(element), shape}));
             }));
           })
      .def("last_push",
           [](const client_binding& self) {
             return self.use([](auto& client, node&) { return client.last_push(); });
           })
      .def("leave", [](const client_binding& self) { self.use([](auto& client, node&) { client.leave(); }); })
      .def("save",
           [](const client_binding& self, const nb::bytes& state) {
             const std::string path =
                 self.use([bytes = std::string{state.c_str(), state.size()}](auto& client, node&) {
                   return client.save(bytes).string();
                 });
             return nb::bytes{path.data(), path.size()};
           })
      .def("origin",
           [](const client_binding& self) {
             const starting_point from = self.use([](auto& client, node&) { return client.origin(); });
             return nb::make_tuple(from.step, nb::bytes{from.state.data(), from.state.size()}, from.version);
           })
      .def("close", &client_binding::close);
}

}  // namespace troupe::python
