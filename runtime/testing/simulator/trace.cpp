#include <troupe/messages/arrays/array_sharing.hpp>
#include <troupe/messages/message.hpp>
#include <troupe/runtime/testing/simulator/trace.hpp>

#include <fmt/format.h>
#include <google/protobuf/message.h>

#include <bit>

namespace troupe::testing {
namespace {

constexpr std::size_t max_shown_body = 120;

std::string place_of(int rank) {
  return rank < 0 ? "head" : fmt::format("rank {}", rank);
}

std::string text_of(const google::protobuf::MessageLite& body) {
  const auto* full = dynamic_cast<const google::protobuf::Message*>(&body);
  const std::string fields = full != nullptr ? full->ShortDebugString() : "...";
  return fmt::format("{} {{{:.{}}{}}}", body.GetTypeName(), fields, max_shown_body,
                     fields.size() > max_shown_body ? "..." : "");
}

}  // namespace

void trace::absorb(std::string_view bytes) {
  hash_ = (std::rotl(hash_, 23) * 31) + std::hash<std::string_view>{}(bytes);
}

void trace::add(time_point when, int rank, const delivery& arrived) {
  entry added{when, fmt::format("{} -> {}: ", place_of(arrived.sender_rank),
                                arrived.receiver.empty() ? place_of(rank) + ", in reply" : arrived.receiver)};
  if (arrived.body != nullptr) {
    absorb(arrived.body->GetTypeName());
    absorb(detail::to_bytes(*arrived.body));
    added.body.reset(arrived.body->New());
    added.body->CheckTypeAndMergeFrom(*arrived.body);
  } else {
    added.after = arrived.failure != nullptr ? fmt::format("error: {}", arrived.failure->what()) : "done";
  }
  for (const array& memory : arrived.arrays) {
    added.after += " + " + to_string(memory.spec());
    if (!array_sharing::is_lent(
            memory)) {  // Lent memory may be there to be written, and hold anything so far.
      absorb({reinterpret_cast<const char*>(memory.bytes().data()), memory.bytes().size()});
    }
  }
  keep(std::move(added));
}

void trace::add(time_point when, std::string event) {
  keep({when, std::move(event)});
}

void trace::keep(entry added) {
  absorb(fmt::format("{} {}{}", added.when.time_since_epoch().count(), added.before, added.after));
  entries_.push_back(std::move(added));
  if (entries_.size() > kept_entries) {
    entries_.pop_front();
  }
}

std::string trace::tail() const {
  std::string text;
  for (const auto& [when, before, body, after] : entries_) {
    text +=
        fmt::format("\n  {:.6f} s  {}{}{}", std::chrono::duration<double>{when.time_since_epoch()}.count(),
                    before, body ? text_of(*body) : "", after);
  }
  return text;
}

}  // namespace troupe::testing
