#pragma once

#include <troupe/messages/message.hpp>
#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/node.hpp>

#include <map>
#include <typeindex>

namespace troupe {

/// What a node lets others ask its agent for.
class offer_table {
public:
  using provider = std::function<proto::ActorAddress(node&, message<proto::Spawn>&)>;

  /// A class may be offered again, which changes nothing.
  void add(const std::string& name, const std::type_info& state, provider provide) {
    const auto [known, is_new] = entries_.emplace(name, entry{state, std::move(provide)});
    if (is_new) {
      on_added_();
    } else if (known->second.state != state) {
      refuse("two classes that other nodes may spawn are both named '{}'", name);
    }
  }

  void remove(const std::string& name) { entries_.erase(name); }

  /// Null if there is no such offer yet.
  [[nodiscard]] const provider* find(const std::string& name) const {
    const auto found = entries_.find(name);
    return found != entries_.end() ? &found->second.provide : nullptr;
  }

  void listen(std::function<void()> on_added) { on_added_ = std::move(on_added); }

private:
  struct entry {
    std::type_index state;
    provider provide;
  };

  std::map<std::string, entry> entries_;
  std::function<void()> on_added_;
};

}  // namespace troupe
