// A step frees its activations and gradients, and the next asks for the same again. glibc would give that
// memory back in between, and take a fault for each page: 3 to 10% of a step on the host.

#include <troupe/python/native/bindings.hpp>

#include <malloc.h>

#include <climits>

namespace troupe::python {

void bind_heap(nb::module_& module) {
  module.def("keep_freed_memory", [](bool keeps) {
    constexpr int largest_block = 32 << 20;  // Left to itself, glibc rises to this, and trims at twice it.
    // NOLINTBEGIN(concurrency-mt-unsafe): they take the arena's lock.
    mallopt(M_MMAP_THRESHOLD, largest_block);
    mallopt(M_TRIM_THRESHOLD, keeps ? INT_MAX : 2 * largest_block);
    // NOLINTEND(concurrency-mt-unsafe)
  });
  module.def("return_freed_memory", [] { malloc_trim(0); });
}

}  // namespace troupe::python
