#include <troupe/actors/collectives/algorithms/elements.hpp>
#include <troupe/actors/collectives/algorithms/signature_exchange.hpp>
#include <troupe/actors/collectives/transport/gpu_staging.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/arrays/copy_bytes.hpp>

#include <algorithm>
#include <numeric>

namespace troupe {
namespace {

/// A summary in someone else's memory.
struct summary_view {
  signature call;
  bool agreed;
  std::span<const std::byte> payload;
  bool on_cards = false;
};

summary_view read_summary(const parcel& received) {
  return {note_of(received).call, note_of(received).what == note::kind::agreement, payload_of(received),
          note_of(received).flow == 1};
}

void assign(summary& target, const summary_view& source) {
  target.call = source.call;
  target.agreed = source.agreed;
  target.payload.resize(source.payload.size());
  copy_bytes(target.payload.data(), source.payload.data(), source.payload.size());
}

std::vector<std::byte> each_signature(const summary_view& block, int ranks) {
  if (!block.agreed) {
    return {block.payload.begin(), block.payload.end()};
  }
  const std::vector<signature> calls(ranks, block.call);
  const auto bytes = std::as_bytes(std::span{calls});
  return {bytes.begin(), bytes.end()};
}

void merge(summary& mine, int my_ranks, const summary_view& theirs, int their_ranks, bool theirs_first) {
  const auto append = [&](std::span<const std::byte> bytes) {
    mine.payload.insert(theirs_first ? mine.payload.begin() : mine.payload.end(), bytes.begin(), bytes.end());
  };
  mine.on_cards = mine.on_cards && theirs.on_cards;
  if (!mine.agreed || !theirs.agreed || mine.call != theirs.call) {
    mine.payload = each_signature({mine.call, mine.agreed, mine.payload}, my_ranks);
    mine.agreed = false;
    append(each_signature(theirs, their_ranks));
  } else if (!mine.call.reduces()) {
    append(theirs.payload);
  } else if (theirs.payload.empty()) {
    mine.payload.clear();
  } else if (!mine.payload.empty()) {
    const element_type type = cpu::partial_type(mine.call.type);
    const std::byte* own = mine.payload.data();
    cpu::combine(mine.call.op, type, theirs_first ? theirs.payload.data() : own,
                 theirs_first ? own : theirs.payload.data(), mine.payload.data(),
                 std::ssize(mine.payload) / size_of(type));
  }
}

bool opens(const parcel& received, const call_port& port) {
  return note_of(received).is_summary() && note_of(received).sequence == port.stamp.sequence;
}

std::optional<parcel> take_summary(std::vector<parcel>& inbox, const call_port& port, int sender) {
  const auto found = std::ranges::find_if(inbox, [&](const parcel& received) {
    return opens(received, port) && note_of(received).sender == sender;
  });
  if (found == inbox.end()) {
    return std::nullopt;
  }
  parcel taken = std::move(*found);
  inbox.erase(found);
  return taken;
}

}  // namespace

bool rides(const signature& call, const participants& members, std::int64_t count) {
  const std::int64_t limit = members.ride_limit();
  if (call.reduces()) {
    return count <= limit && count * size_of(cpu::partial_type(call.type)) <= limit;
  }
  return count <= limit &&
         count * size_of(call.type) * (call.only_root_gives() ? 1 : members.size()) <= limit;
}

std::int64_t input_count(const signature& call, int ranks, int position,
                         std::span<const std::int64_t> lengths) {
  using enum collective;
  if (call.declared_lengths(ranks) > 0) {
    return std::reduce(lengths.begin(), lengths.end());
  }
  if (call.only_root_gives() && position != call.root) {
    return 0;
  }
  return call.count *
         (call.kind == reduce_scatter || call.kind == scatter || call.kind == all_to_all ? ranks : 1);
}

void signature_exchange::begin(const call_port& port, const request* own) {
  distance_ = 1;
  sent_ = false;
  if (own == nullptr) {
    return;
  }
  const signature& call = own->call;
  const std::int64_t given = input_count(call, port.members.size(), port.self(), own->lengths);
  const bool is_for_gpu =
      own->staging != nullptr && own->staging->reduces_on_gpu() && !port.members.is_star();
  const std::int64_t count = !is_for_gpu && rides(call, port.members, given) ? given : 0;
  const auto lengths = std::as_bytes(std::span{own->lengths});
  summary_.call = call;
  summary_.agreed = true;
  // What is small enough to ride goes faster that way.
  summary_.on_cards = own->staging != nullptr &&
                      !rides(call, port.members, own->lengths.empty() ? call.count : given) &&
                      own->staging->offer_cards(port.self(), port.stamp.sequence);
  summary_.payload.resize(lengths.size() + (count * size_of(call.type)));
  std::ranges::copy(lengths, summary_.payload.begin());
  if (count == 0) {
    return;
  }
  const std::int64_t first = gathers_in_place(*own) ? port.self() * count : 0;
  if (own->staging != nullptr) {
    own->staging->need_input(first, count);
  }
  pack(*own->input, first, count, &summary_.payload[lengths.size()]);
  if (const element_type wide = cpu::partial_type(call.type); call.reduces() && wide != call.type) {
    const std::vector narrow = summary_.payload;
    summary_.payload.resize(count * size_of(wide));
    cpu::cast(call.type, narrow.data(), wide, summary_.payload.data(), count);
  }
}

void signature_exchange::send_summary(const call_port& port, int position) const {
  note head = port.marked(summary_.agreed ? note::kind::agreement : note::kind::disagreement);
  head.call = summary_.call;
  head.flow = summary_.on_cards ? 1 : 0;
  port.transport.send(port.members.peer_at(position), head, summary_.payload);
}

bool signature_exchange::advance(const call_port& port, std::vector<parcel>& inbox) {
  if (!port.members.is_star()) {
    return advance_as_peer(port, inbox);
  }
  if (port.self() == port.members.hub()) {
    return advance_as_hub(port, inbox);
  }
  if (!std::exchange(sent_, true)) {
    send_summary(port, port.members.hub());
  }
  const std::optional<parcel> answer = take_summary(inbox, port, port.members.hub());
  if (answer) {
    assign(summary_, read_summary(*answer));
  }
  return answer.has_value();
}

bool signature_exchange::advance_as_peer(const call_port& port, std::vector<parcel>& inbox) {
  const int ranks = port.members.size();
  for (; distance_ < ranks; distance_ *= 2, sent_ = false) {
    const int mine = port.self() & -distance_;
    const int theirs = mine ^ distance_;
    if (theirs >= ranks) {
      continue;
    }
    // The last block may be short. Each of its ranks then serves several of the other block.
    const int my_ranks = std::min(distance_, ranks - mine);
    const int their_ranks = std::min(distance_, ranks - theirs);
    const int offset = port.self() - mine;
    if (!std::exchange(sent_, true)) {
      for (int other = offset; other < their_ranks; other += my_ranks) {
        send_summary(port, theirs + other);
      }
    }
    const std::optional<parcel> received = take_summary(inbox, port, theirs + (offset % their_ranks));
    if (!received) {
      return false;
    }
    merge(summary_, my_ranks, read_summary(*received), their_ranks, theirs < mine);
  }
  return true;
}

bool signature_exchange::advance_as_hub(const call_port& port, std::vector<parcel>& inbox) {
  const int ranks = port.members.size();
  if (std::ranges::count_if(inbox, [&](const parcel& received) { return opens(received, port); }) < ranks) {
    return false;
  }
  std::vector<summary> blocks(ranks);
  for (int position = 0; position < ranks; ++position) {
    assign(blocks[position], read_summary(take_summary(inbox, port, position).value()));
  }
  for (int distance = 1; distance < ranks; distance *= 2) {
    for (int right = distance; right < ranks; right += 2 * distance) {
      const summary& merged = blocks[right];
      merge(blocks[right - distance], distance, {merged.call, merged.agreed, merged.payload},
            std::min(distance, ranks - right), false);
    }
  }
  summary_ = std::move(blocks.front());
  for (int position = 0; position < ranks; ++position) {
    send_summary(port, position);
  }
  return true;
}

}  // namespace troupe
