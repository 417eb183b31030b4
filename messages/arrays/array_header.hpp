#pragma once

// The spec of an array on the wire.

#include <troupe/messages/array_view.hpp>
#include <troupe/messages/schemas/wire.pb.h>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

inline void write_spec(const array_spec& spec, proto::ArrayHeader& header) {
  header.set_type(static_cast<std::uint32_t>(spec.type));
  header.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
}

[[nodiscard]] inline array_spec read_spec(const proto::ArrayHeader& header) {
  if (header.type() >= detail::element_type_count) {
    refuse("an array has the unknown element type {}", header.type());
  }
  return {static_cast<element_type>(header.type()), {header.shape().begin(), header.shape().end()}};
}

}  // namespace troupe
