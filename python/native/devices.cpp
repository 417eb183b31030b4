// Devices, and the descriptors of their operators.

#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/kernels/layers.hpp>
#include <troupe/kernels/programs/attribute.hpp>
#include <troupe/python/native/bindings.hpp>

#include <nanobind/stl/variant.h>

namespace troupe::python {
namespace {

struct open_device {
  std::shared_ptr<node> home;
  device opened;
};
using held_device = held<open_device>;

auto describe_device(const device_info& info) {
  return std::tuple{to_string(info.name), info.name.type.value(), info.priority,
                    info.memory_bytes,    info.description,       info.kernels};
}

auto list_devices(const held_node& home, bool everywhere) {
  const device_set found = home.use([everywhere](node& own) {
    const device_manager manager{own};
    return everywhere ? manager.all() : manager.local();
  });
  std::vector<decltype(describe_device({}))> all;
  std::ranges::transform(found.devices(), std::back_inserter(all), describe_device);
  return all;
}

auto contents_of(const operator_descriptor& descriptor) {
  std::map<std::string, argument_value::variant> attributes;
  for (const proto::Attribute& attribute : descriptor.attributes()) {
    attributes.emplace(attribute.name(), value_of(attribute).value);
  }
  return std::tuple{std::vector(descriptor.inputs().begin(), descriptor.inputs().end()),
                    std::vector(descriptor.outputs().begin(), descriptor.outputs().end()), attributes};
}

void run_operators(const held_device& self, const std::vector<const operator_descriptor*>& operators,
                   const nb::dict& arrays) {
  std::vector<loan> loans;
  std::vector<binding> bindings;
  for (const auto& [name, values] : arrays) {
    bindings.push_back({name_in(name), loans.emplace_back(borrow(values)).view});
  }
  // The device works in the caller's memory, so the call must not end before it has.
  self.use([&](open_device& own) {
    const interruption never{[] { return false; }};
    own.opened.run_each(operators, bindings);
    loans.clear();
  });
}

}  // namespace

const operator_registry& all_operators() {
  static const operator_registry operators = [] {
    operator_registry all = operator_registry::built_in();
    add_layers(all);
    return all;
  }();
  return operators;
}

void bind_devices(nb::module_& module) {
  nb::class_<operator_descriptor>(module, "Descriptor").def("contents", contents_of);
  module.def("describe", [](const std::string& type, nb::handle arguments) {
    return all_operators().describe(type, read_arguments(arguments));
  });
  module.def("list_devices", list_devices);
  module.def("open_device", [](const held_node& home, const std::string& name) {
    return held_device{home.use([&](node& own) {
      return std::make_shared<open_device>(own.share(), device_manager{own}.open(name));
    })};
  });
  nb::class_<held_device>(module, "Device")
      .def("info",
           [](const held_device& self) {
             return self.use([](open_device& own) { return describe_device(own.opened.info()); });
           })
      .def("write",
           [](const held_device& self, const std::string& name, nb::handle values) {
             self.use(
                 [&name, memory = borrow(values)](open_device& own) { own.opened.write(name, memory.view); });
           })
      .def("read",
           [](const held_device& self, const std::string& name) {
             return to_python(
                 self.use([&](open_device& own) { return lend(*own.home, own.opened.read(name)); }));
           })
      .def("run", run_operators)
      .def("close", &held_device::close);
}

}  // namespace troupe::python
