#pragma once

// Errors on the wire.

#include <troupe/messages/error.hpp>
#include <troupe/messages/schemas/wire.pb.h>

namespace troupe {

[[nodiscard]] inline proto::Failure to_proto(const error& failure) {
  proto::Failure wire;
  wire.set_code(static_cast<std::uint32_t>(failure.code()));
  wire.set_text(failure.what());
  return wire;
}

[[nodiscard]] inline error from_proto(const proto::Failure& wire) {
  return {static_cast<errc>(wire.code()), wire.text()};
}

}  // namespace troupe
