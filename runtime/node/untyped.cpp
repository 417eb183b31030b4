#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/node/untyped.hpp>

namespace troupe::untyped {

void learn(node& home, const detail::codec_list& codecs) {
  node_access(home)->messaging().codecs().learn(codecs);
}

detail::open_message open(node& home, const caf::message& content) {
  return node_access(home)->messaging().codecs().open(content);
}

std::string label_of(node& home, const detail::any_actor& handle) {
  return node_access(home)->messaging().actors().endpoint_of(handle)->label();
}

std::uint64_t host_of(node& home, const detail::any_actor& handle) {
  const node_access core{home};
  return core->messaging().actors().endpoint_of(handle)->receiver().value_or(actor_address{}).node;
}

error node_has_left() {
  return node_core::gone();
}

}  // namespace troupe::untyped
