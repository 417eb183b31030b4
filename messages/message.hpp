#pragma once

#include <troupe/messages/array.hpp>

#include <concepts>
#include <string>
#include <vector>

namespace google::protobuf {
class MessageLite;
}

namespace troupe {

/// What actors exchange: a Protobuf message, and any number of arrays beside it.
template <class Body>
struct message {
  static_assert(std::derived_from<Body, google::protobuf::MessageLite>,
                "this type cannot travel: the body of a troupe::message must be a Protobuf message. Put "
                "numbers and text in its fields, and bulk data in the arrays beside it");

  Body body;
  std::vector<array> arrays;
};

namespace detail {

/// Serializes `body` with its maps in order, so that equal bodies give equal bytes in every run.
[[nodiscard]] std::string to_bytes(const google::protobuf::MessageLite& body);

}  // namespace detail

}  // namespace troupe
