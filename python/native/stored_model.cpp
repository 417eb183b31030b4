// Reads the weights of a checkpoint or a safetensors file, and checksums of memory.

#include <troupe/actors/checkpoints/format/table_file.hpp>
#include <troupe/actors/checkpoints/saving/warm_start.hpp>
#include <troupe/python/native/bindings.hpp>

namespace troupe::python {
namespace {

struct open_model {
  open_model(node& own, const std::string& given)
      : home{own.share()}, place{locate_weights(own.disk(), given)}, stored{own.disk(), place} {}

  std::shared_ptr<node> home;
  std::string place;
  stored_model stored;
};
using held_model = held<open_model>;

/// By name: the type's code, the shape, the optimizer and the version.
auto list_weights(const held_model& self) {
  return self.use([](const open_model& model) {
    std::map<std::string, std::tuple<std::string, extents, std::string, std::int64_t>> all;
    for (const auto& [name, entry] : model.stored.weights()) {
      all[name] = {entry.code, entry.spec.shape, entry.optimizer, entry.version};
    }
    return all;
  });
}

/// Its bytes.
nb::object read_slot(const held_model& self, const std::string& slot, const std::string& name) {
  return to_python(self.use([&](const open_model& model) {
    const stored_model::weight& entry = model.stored.weights().at(name);
    const auto values = std::make_shared<array>(array::allocate(entry.spec));
    model.stored.read(slot, entry, 0, *values);
    return lend(*model.home,
                {values->writable().writable_data(), {element_type::uint8, {entry.spec.size_bytes()}}},
                values);
  }));
}

void bind_stored_table(nb::module_& module) {
  nb::class_<row_store>(module, "StoredTable")
      .def("rows",
           [](const row_store& table, nb::handle keys) {
             const loan listed = borrow(keys);
             const array rows =
                 array::allocate({element_type::float32, {listed.view.size(), table.rows().width()}});
             table.read(key_span::of(listed.view), rows.writable().values<float>());
             return to_numpy(rows);
           })
      .def("keys", [](const row_store& table) {
        return to_numpy(sorted_keys(std::array{table.keys_where([](std::uint64_t) { return true; })}));
      });
}

}  // namespace

void bind_stored_model(nb::module_& module) {
  module.def("open_model", [](const held_node& home, const nb::bytes& source) {
    return held_model{home.use([given = std::string{source.c_str(), source.size()}](node& own) {
      return std::make_shared<open_model>(own, given);
    })};
  });
  bind_stored_table(module);
  nb::class_<held_model>(module, "StoredModel")
      .def("place",
           [](const held_model& self) {
             return nb::bytes{self.with_gil().place.data(), self.with_gil().place.size()};
           })
      .def("step", [](const held_model& self) { return self.with_gil().stored.step(); })
      .def("widths",
           [](const held_model& self) {
             std::map<std::string, std::int64_t> all;
             for (const auto& [name, entry] : self.with_gil().stored.tables()) {
               all[name] = entry.spec.shape.at(1);
             }
             return all;
           })
      .def("table",
           [](const held_model& self, const std::string& name) {
             return self.use([&](const open_model& model) { return read_whole_table(model.stored, name); });
           })
      .def("weights", list_weights)
      .def("read", read_slot)
      .def("user_state",
           [](const held_model& self) {
             return to_python(self.use(
                 [](const open_model& model) { return lend(*model.home, model.stored.user_state()); }));
           })
      .def("close", &held_model::close);
  module.def("checksum", [](std::uintptr_t address, std::size_t bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a tensor's `data_ptr`, which is cheaper than its buffer.
    return checksum_of({reinterpret_cast<const std::byte*>(address), bytes});
  });
}

}  // namespace troupe::python
