// Views from and to the JSON form of NumPy's and CUDA's array interface.

#include <troupe/messages/array_view.hpp>
#include <troupe/messages/arrays/typestr.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/json.hpp>

namespace troupe {
namespace {

using nlohmann::json;

constexpr std::uint64_t legacy_default_stream = 1;

/// The value of `key`, or null if it is absent or null.
const json* optional_key(const json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

const json& required_key(const json& object, const char* key) {
  const json* value = optional_key(object, key);
  if (value == nullptr) {
    refuse("missing key '{}'", key);
  }
  return *value;
}

element_type read_type(const json& typestr) {
  if (!typestr.is_string()) {
    refuse("'typestr' must be a string");
  }
  const stored_type stored = parse_typestr(typestr.get_ref<const std::string&>());
  if (stored.big_endian) {
    refuse("typestr {} has a foreign byte order; convert the array to little-endian", typestr.dump());
  }
  return stored.type;
}

array_view read_view(const json& object, bool on_gpu) {
  const std::int64_t version = read_integer(required_key(object, "version"), "version");
  if (version < 2) {
    refuse("version {} is too old; 2 or later is needed", version);
  }
  const json& data = required_key(object, "data");
  if (!data.is_array() || data.size() != 2 || !data[0].is_number_unsigned() || !data[1].is_boolean()) {
    refuse("'data' must be [address, read-only flag]");
  }
  array_spec spec{read_type(required_key(object, "typestr")),
                  read_integers(required_key(object, "shape"), "shape")};
  if (optional_key(object, "mask") != nullptr) {
    refuse("'mask' is not supported; fill the masked elements first");
  }

  view_options options{.read_only = data[1].get<bool>(), .on_gpu = on_gpu};
  if (const json* strides = optional_key(object, "strides")) {
    options.strides = read_integers(*strides, "strides");
    if (options.strides.size() != spec.shape.size()) {
      refuse("'strides' and 'shape' differ in length");
    }
  }
  if (const json* stream = optional_key(object, "stream")) {
    if (!stream->is_number_unsigned()) {
      refuse("'stream' must be null or a positive integer");
    }
    options.stream = stream->get<std::uint64_t>();
  } else if (on_gpu && version == 2 && !object.contains("stream")) {
    options.stream = legacy_default_stream;  // Version 2 cannot say whether the data is ready.
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the format gives the address as a number.
  return {reinterpret_cast<void*>(data[0].get<std::uintptr_t>()), std::move(spec), std::move(options)};
}

array_view parse(std::string_view text, bool on_gpu) {
  return explain_failure([] { return "array interface"; },
                         [&] { return read_view(parse_json_object(text), on_gpu); });
}

}  // namespace

array_view array_view::from_array_interface(std::string_view text) {
  return parse(text, false);
}

array_view array_view::from_cuda_array_interface(std::string_view text) {
  return parse(text, true);
}

std::string array_view::to_array_interface() const {
  json object{{"version", 3},
              {"typestr", to_typestr(type())},
              {"shape", shape()},
              {"data", json::array({reinterpret_cast<std::uintptr_t>(data_), read_only()})},
              {"strides", contiguous() ? json{} : json(options_.strides)}};
  if (options_.stream) {
    object["stream"] = *options_.stream;
  }
  return object.dump();
}

}  // namespace troupe
