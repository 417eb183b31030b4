#pragma once

// How a troupe::message looks to CAF's serializer: as one type, which holds the name and the bytes of its
// body. Its arrays travel beside the BASP message. Any other content is *plain*, and CAF's own business.

#include <troupe/runtime/messaging/codec_table.hpp>

#include <caf/actor_system_config.hpp>

namespace troupe {

/// What arrives in place of a request that cannot be decoded.
struct undecodable {
  error reason;
};

/// The message that CAF is reading.
struct arrival {
  std::vector<array>* arrays = nullptr;
  bool is_response = false;
};

/// From now on an envelope that the system reads turns into the message in it. Both references must outlive
/// the reading.
void register_envelope(caf::actor_system_config& config, const codec_table& codecs, const arrival& current);

/// It refers to `body`. Throws if that is too large.
[[nodiscard]] caf::message make_envelope(const detail::message_codec& codec,
                                         const google::protobuf::MessageLite& body);

/// Throws unless CAF's serializer can write plain content as it is. CAF itself would send a part of it,
/// change a number, or never return.
void check_plain(caf::execution_unit& context, const caf::message& content);

}  // namespace troupe

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(troupe::undecodable)
