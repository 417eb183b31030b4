#pragma once

// What the members of a group send each other: parcels that start with a note.

#include <troupe/actors/collectives/algorithms/signature.hpp>
#include <troupe/runtime/links/parcel.hpp>

#include <cstring>
#include <type_traits>

namespace troupe {

/// Calls happen in order within a *queue*. Queue 0 has a group's collectives, and each sender and receiver
/// have another for each tag, which is the upper half.
using queue_id = std::uint64_t;

/// So that a note can name each, and a star's hub.
inline constexpr int max_group_size = 65535;

struct note {
  // NOLINTNEXTLINE(performance-enum-size): a narrower one would leave padding on the wire.
  enum class kind : std::uint16_t {
    agreement,     ///< A block of ranks all passed `call`. What rides with their signatures follows.
    disagreement,  ///< They did not. The signature of each follows.
    chunk,         ///< The next chunk of a flow follows.
    loan,          ///< A `loan` follows, which says where the next chunk lies in shared memory.
    returned,      ///< The next chunk of a flow has been written over the loan that it was reduced from.
    receipt,       ///< An int64 follows: this many chunks of a flow have been used.
  };

  std::uint64_t sequence;  ///< Counts the calls of the queue.
  queue_id queue;
  std::uint16_t sender;  ///< A position in the queue's participants.
  kind what;
  std::uint32_t flow;  ///< In a summary: 1 if all its ranks have offered their cards.
  signature call;

  [[nodiscard]] bool is_summary() const { return what <= kind::disagreement; }
};

static_assert(std::has_unique_object_representations_v<note> && sizeof(note) == parcel::head_size);

[[nodiscard]] inline const note& note_of(const parcel& received) {
  return *reinterpret_cast<const note*>(received.bytes().data());
}

[[nodiscard]] inline std::span<const std::byte> payload_of(const parcel& received) {
  return received.bytes().subspan(sizeof(note));
}

template <class T>
[[nodiscard]] const T& payload_as(const parcel& received) {
  return *reinterpret_cast<const T*>(payload_of(received).data());
}

template <class T>
[[nodiscard]] std::span<const std::byte> bytes_of_one(const T& value) {
  return std::as_bytes(std::span{&value, 1});
}

}  // namespace troupe
