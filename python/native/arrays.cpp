#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/arrays/typestr.hpp>
#include <troupe/python/native/arrays.hpp>

#include <dlpack/dlpack.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

namespace troupe::python {
namespace {

/// `format` is as in Python's module struct.
element_type type_of_format(std::string_view format, std::int64_t size) {
  if (format.starts_with('>') || format.starts_with('!')) {
    refuse("the array is big-endian, a foreign byte order; convert it with astype(x.dtype.newbyteorder())");
  }
  const std::string_view code = format.substr(std::min(format.find_first_not_of("@=<"), format.size()));
  for (const auto& [codes, kind] :
       {std::pair<std::string_view, char>{"bhilqn", 'i'}, {"BHILQNc", 'u'}, {"efd", 'f'}}) {
    if (code.size() == 1 && codes.find(code) != std::string_view::npos) {
      return parse_typestr(std::string{'=', kind, static_cast<char>('0' + size)}).type;
    }
  }
  refuse("the array's elements are {}, and Troupe takes integers and floats of up to 64 bits",
         code == "?"             ? "bool"
         : code.starts_with('Z') ? "complex"
                                 : fmt::format("of format '{}'", format));
}

loan from_buffer(nb::handle object, nb::object memory) {
  static const nb::handle mask = PyUnicode_InternFromString("mask");
  if (nb::hasattr(object, mask)) {
    refuse("the array has a mask; fill the masked elements first");
  }
  Py_buffer buffer{};
  if (PyObject_GetBuffer(memory.ptr(), &buffer, PyBUF_FULL_RO) != 0) {
    throw nb::python_error{};
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release{&buffer, PyBuffer_Release};
  if (buffer.suboffsets != nullptr) {
    refuse("the array has suboffsets; copy it");
  }
  const int strides = PyBuffer_IsContiguous(&buffer, 'C') != 0 ? 0 : buffer.ndim;
  return {{buffer.buf,
           {type_of_format(buffer.format, buffer.itemsize), {buffer.shape, buffer.shape + buffer.ndim}},
           {.strides = {buffer.strides, buffer.strides + strides}, .read_only = buffer.readonly != 0}},
          keep(std::move(memory))};
}

loan from_dlpack(nb::handle object) {
  constexpr int stream = 1;
  static constinit PyObject* capsule_of = nullptr;  // Under the GIL, which an import may let go of.
  if (capsule_of == nullptr) {
    capsule_of = nb::getattr(nb::module_::import_("troupe._arrays"), "capsule_of").release().ptr();
  }
  nb::object capsule = nb::handle{capsule_of}(object, stream);
  // While it has this name, the capsule calls the tensor's deleter itself.
  const void* tensor = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
  if (tensor == nullptr) {
    throw nb::python_error{};
  }
  return {array_view::from_dlpack(*static_cast<const DLManagedTensor*>(tensor), stream),
          keep(std::move(capsule))};
}

std::string as_json(nb::handle interface) {
  return nb::cast<std::string>(
      nb::module_::import_("json").attr("dumps")(interface, nb::arg("default") = nb::builtins()["int"]));
}

loan from_any(nb::handle object) {
  static const nb::handle dlpack = PyUnicode_InternFromString("__dlpack__");
  if (PyObject_CheckBuffer(object.ptr()) != 0) {
    if (nb::object memory = nb::steal(PyMemoryView_FromObject(object.ptr())); memory.is_valid()) {
      return from_buffer(object, std::move(memory));
    }
    if (!nb::hasattr(object, dlpack)) {
      throw nb::python_error{};
    }
    PyErr_Clear();  // The protocol has no bfloat16, and no GPU.
  }
  if (nb::hasattr(object, dlpack)) {
    return from_dlpack(object);
  }
  for (const auto& [name, read] :
       {std::pair{"__cuda_array_interface__", &array_view::from_cuda_array_interface},
        {"__array_interface__", &array_view::from_array_interface}}) {
    // NumPy's scalars, for one, keep their memory in the dictionary.
    if (const nb::object interface = nb::getattr(object, name, nb::none()); !interface.is_none()) {
      return {read(as_json(interface)), keep(nb::make_tuple(object, interface))};
    }
  }
  refuse("a {} is no array: it has neither the buffer protocol, nor DLPack, nor an array interface",
         nb::inst_name(object).c_str());
}

nb::dlpack::dtype dtype_of(element_type type) {
  const DLDataTypeCode code = type == element_type::bfloat16 ? kDLBfloat
                              : is_float(type)               ? kDLFloat
                              : type >= element_type::uint8  ? kDLUInt
                                                             : kDLInt;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(size_of(type) * 8), 1};
}

template <class... Kind>
nb::object export_as(const loan& memory) {
  using holder = held<const void>;
  const nb::capsule owner{new holder{memory.owner},
                          [](void* own) noexcept { delete static_cast<holder*>(own); }};
  const array_view& view = memory.view;
  const std::vector<std::size_t> shape(view.shape().begin(), view.shape().end());
  return nb::ndarray<Kind...>{
      const_cast<std::byte*>(view.data()), shape.size(), shape.data(), owner, nullptr, dtype_of(view.type()),
      view.on_gpu() ? kDLCUDA : kDLCPU,    memory.gpu}
      .cast();
}

}  // namespace

loan borrow(nb::handle object) {
  check_not_forked();
  try {
    return object.is_none() ? loan{} : from_any(object);
  } catch (const nb::python_error& raised) {
    if (!raised.matches(PyExc_Exception)) {  // Ctrl-C.
      throw;
    }
    refuse("cannot use this {}: {}", nb::inst_name(object).c_str(), nb::str(raised.value()).c_str());
  }
}

loan lend(node& home, array_view view, std::shared_ptr<const void> owner) {
  if (!view.on_gpu() || view.size() == 0) {
    return {std::move(view), std::move(owner)};
  }
  const array_copier carrier{home};
  const int gpu = carrier.place_of(view).value();
  return {std::move(view), carrier.outlasting_kernels(gpu, std::move(owner)), gpu};
}

loan lend(node& home, const array& values) {
  return lend(home, array_sharing::is_writable(values) ? values.writable() : array_view{values},
              std::make_shared<array>(values));
}

nb::object to_python(const loan& memory) {
  if (memory.view.on_gpu() || memory.view.type() == element_type::bfloat16) {
    return memory.view.read_only() ? export_as<nb::array_api, nb::ro>(memory)
                                   : export_as<nb::array_api>(memory);
  }
  return memory.view.read_only() ? export_as<nb::numpy, nb::ro>(memory) : export_as<nb::numpy>(memory);
}

}  // namespace troupe::python
