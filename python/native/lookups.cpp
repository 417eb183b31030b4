#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/python/native/bags.hpp>
#include <troupe/python/native/bindings.hpp>

namespace troupe::python {
namespace {

template <class T>
std::vector<T> copy_of(nb::handle given) {
  const loan memory = borrow(given);
  const std::span values = given.is_none() ? std::span<const T>{} : memory.view.values<const T>();
  return {values.begin(), values.end()};
}

/// With no `offsets` there are `count` bags of one size.
void make_bags(bags* made, const lookup& ids, nb::handle offsets, std::int64_t count, nb::handle weights,
               bool takes_mean) {
  std::vector starts = copy_of<std::int64_t>(offsets);
  if (offsets.is_none() && count > 0) {
    starts.resize(count);
    std::ranges::generate(starts, [bag = std::int64_t{}, size = std::ssize(ids.numbers()) / count]() mutable {
      return size * bag++;
    });
  }
  new (made) bags{ids, std::move(starts), copy_of<float>(weights), takes_mean};
}

}  // namespace

void bind_lookups(nb::module_& module) {
  nb::class_<lookup>(module, "Lookup")
      .def(
          "__init__",
          [](lookup* made, nb::handle ids, std::optional<std::int64_t> padding) {
            drop_kept_objects();  // A model that is served from memory makes no other call that would.
            new (made) lookup{borrow(ids).view, padding};
          },
          nb::arg(), nb::arg().none())
      .def("has", [](const lookup& self, nb::handle ids) { return self.has(borrow(ids).view); })
      .def("keys", [](const lookup& self) { return to_numpy(self.keys()); })
      .def("take_rows", [](lookup& self, nb::handle rows) { self.take_rows(borrow(rows)); });
  nb::class_<row_batch>(module, "RowGradients").def("are_finite", [](const row_batch& self) {
    return cpu::all_finite(self.values.values<float>());
  });
  nb::class_<bags>(module, "Bags")
      .def("__init__", make_bags, nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::keep_alive<1, 2>())
      .def("pool", [](const bags& self, nb::handle pooled) { self.pool(borrow(pooled).view); })
      .def("spread", [](const bags& self, nb::handle gradients,
                        float factor) { return self.spread(borrow(gradients).view, factor); })
      .def("weigh", [](const bags& self, nb::handle gradients) {
        return to_numpy(self.weigh(borrow(gradients).view));
      });
}

}  // namespace troupe::python
