#include <troupe/messages/array_view.hpp>
#include <troupe/messages/text/fail.hpp>

#include <dlpack/dlpack.h>

namespace troupe {
namespace {

element_type read_type(DLDataType type) {
  const auto named = [&](std::string_view family) {
    return parse_element_type(fmt::format("{}{}", family, type.bits));
  };
  if (type.lanes == 1) {
    switch (type.code) {
      case kDLInt:
        return named("int");
      case kDLUInt:
        return named("uint");
      case kDLFloat:
        return named("float");
      case kDLBfloat:
        return named("bfloat");
      default:
        break;
    }
  }
  refuse("type code {} with {} lanes is not supported", type.code, type.lanes);
}

bool is_gpu_memory(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
      return false;
    case kDLCUDA:
    case kDLCUDAManaged:
      return true;
    default:
      refuse("device type {} is neither the host nor CUDA", static_cast<int>(device.device_type));
  }
}

array_view read_view(const DLTensor& tensor, std::optional<std::uint64_t> stream) {
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    refuse("no valid shape");
  }
  array_spec spec{read_type(tensor.dtype), {tensor.shape, tensor.shape + tensor.ndim}};
  view_options options{.on_gpu = is_gpu_memory(tensor.device)};
  options.stream = options.on_gpu ? stream : std::nullopt;
  if (tensor.strides != nullptr) {
    options.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
    for (std::int64_t& stride : options.strides) {  // DLPack counts elements.
      if (__builtin_mul_overflow(stride, size_of(spec.type), &stride)) {
        refuse("strides overflow");
      }
    }
  }
  auto* start = static_cast<std::byte*>(tensor.data);
  return {start == nullptr ? nullptr : start + tensor.byte_offset, std::move(spec), std::move(options)};
}

}  // namespace

array_view array_view::from_dlpack(const DLManagedTensor& tensor, std::optional<std::uint64_t> stream) {
  return explain_failure([] { return "DLPack tensor"; }, [&] { return read_view(tensor.dl_tensor, stream); });
}

}  // namespace troupe
