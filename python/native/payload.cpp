#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/python/native/payload.hpp>
#include <troupe/runtime/links/data_plane.hpp>

#include <nanobind/stl/string.h>

namespace troupe::python {

outgoing::outgoing(const nb::bytes& bytes, const nb::list& given) : data{bytes.c_str(), bytes.size()} {
  for (const nb::handle one : given) {
    if (arrays.emplace_back(borrow(one)).view.on_gpu()) {
      refuse("a message cannot carry GPU memory");
    }
  }
}

std::vector<array> outgoing::copy_arrays(node& home, std::uint64_t receiver) const {
  std::vector<array> copies;
  for (const loan& source : arrays) {
    {
      const node_lock lock{home};
      copies.push_back(data_plane::of(home).allocate_for(receiver, source.view.spec()));
    }
    source.view.copy_to(copies.back().writable());
  }
  return copies;
}

nb::tuple to_python(payload received) {
  nb::list arrays;
  for (array& memory : received.arrays) {
    const auto own = std::make_shared<array>(array_sharing::make_own(std::move(memory)));
    arrays.append(to_python(loan{own->writable(), own}));
  }
  const auto as_bytes = [](const std::string& text) { return nb::bytes{text.data(), text.size()}; };
  return nb::make_tuple(received.type, as_bytes(received.data), arrays, as_bytes(received.raised));
}

}  // namespace troupe::python
