#include <troupe/python/native/bindings.hpp>
#include <troupe/runtime/testing/simulator/world.hpp>

namespace troupe::python {
namespace {

void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const error& failure) {
    const std::string_view text = failure.what();  // It may quote a path, which need not be UTF-8.
    const nb::object raised =
        nb::module_::import_("troupe._error")
            .attr("from_native")(nb::bytes{text.data(), text.size()}, static_cast<int>(failure.code()));
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  } catch (const testing::process_halted&) {
    PyErr_SetNone(nb::module_::import_("troupe._error").attr("Crashed").ptr());
  }
}

}  // namespace
}  // namespace troupe::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace troupe::python;
  nb::set_leak_warnings(false);  // A forked child, or a daemon thread, holds objects to the end.
  nb::register_exception_translator(raise_in_python);
  module.attr("version") = TROUPE_VERSION;
  bind_node(module);
  bind_group(module);
  bind_parameters(module);
  bind_training(module);
  bind_stored_model(module);
  bind_lookups(module);
  bind_heap(module);
  bind_devices(module);
  bind_loader_worker(module);
  bind_futures(module);
  bind_handles(module);
  bind_calls(module);
  bind_python_actor(module);
  bind_local_job(module);
  bind_cluster(module);
}
