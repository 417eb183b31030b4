#pragma once

#include <troupe/messages/schemas/wire.pb.h>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/interface.hpp>

#include <string>
#include <unordered_map>

namespace troupe {

/// The types of message that a node has met, in the interfaces of its actors and handles.
class codec_table {
public:
  void learn(const detail::codec_list& codecs) {
    for (const detail::message_codec* codec : codecs) {
      learn(codec);
    }
  }

  void learn(const detail::call_type& type) {
    learn(type.request);
    learn(type.reply);
  }

  /// Null if `content` is not one message of a known type.
  [[nodiscard]] const detail::message_codec* find(const caf::type_erased_tuple& content) const {
    const auto found = by_type_.find(content.size() == 1 ? content.type(0).second : nullptr);
    return found == by_type_.end() ? nullptr : found->second;
  }

  /// Empty unless `find` finds it.
  [[nodiscard]] detail::open_message open(const caf::type_erased_tuple& content) const {
    const detail::message_codec* codec = find(content);
    return codec != nullptr ? codec->open(content) : detail::open_message{};
  }

  /// A node that has met `Foreign` gets that for any type that it has not.
  [[nodiscard]] result<caf::message> decode(std::string_view name, std::string_view body,
                                            std::vector<array> arrays) const {
    const auto found = by_name_.find(name);
    if (found == by_name_.end() && by_type_.contains(&typeid(message<proto::Foreign>))) {
      message<proto::Foreign> unknown{{}, std::move(arrays)};
      unknown.body.set_type(name.data(), name.size());
      unknown.body.set_body(body.data(), body.size());
      return caf::make_message(std::move(unknown));
    }
    if (found == by_name_.end()) {
      return make_error(errc::invalid_argument, "the receiver does not take {}", name);
    }
    caf::message content = found->second->decode(body, std::move(arrays));
    if (content.empty()) {
      return make_error(errc::invalid_argument, "a {} does not parse at the receiver", name);
    }
    return content;
  }

private:
  void learn(const detail::message_codec* codec) {
    if (codec != nullptr && by_type_.try_emplace(codec->type, codec).second) {
      by_name_.emplace(codec->name, codec);
    }
  }

  std::unordered_map<std::string_view, const detail::message_codec*> by_name_;

  // By address, since a type_index hashes the name. A shared library with its own copy brings its own codec.
  std::unordered_map<const std::type_info*, const detail::message_codec*> by_type_;
};

}  // namespace troupe
