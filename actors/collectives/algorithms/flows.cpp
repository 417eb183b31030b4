#include <troupe/actors/collectives/algorithms/flows.hpp>

namespace troupe {
namespace {

constexpr int everyone = flow::everyone;

class flow_lister {
public:
  flow_lister(const participants& members, const std::function<void(const flow&)>& take)
      : members_{members}, take_{take} {}

  /// The origin owns it, or else the receiver.
  void single(int origin, int receiver, std::int64_t count, std::int64_t source_first,
              std::int64_t target_first) const {
    int owner = origin == everyone ? receiver : origin;
    if (members_.is_star() && (origin == everyone || origin != receiver)) {
      owner = members_.hub();
    }
    if (count > 0) {
      take_({origin, owner, receiver, count, source_first, target_first});
    }
  }

  /// Cuts the elements into a range for each rank to own, at multiples of a cache line or more.
  void shared_out(int origin, int receiver, std::int64_t count) const {
    if (members_.is_star()) {
      single(origin, receiver, count, 0, 0);
      return;
    }
    constexpr std::int64_t grain = 64;
    const std::int64_t range = (((count - 1) / (members_.size() * grain)) + 1) * grain;
    for (int owner = 0; owner * range < count; ++owner) {
      const std::int64_t first = owner * range;
      take_({origin, owner, receiver, std::min(range, count - first), first, first});
    }
  }

  template <class Length>
  void gathering(int receiver, const Length& length_of) const {
    std::int64_t first = 0;
    for (int origin = 0; origin < members_.size(); first += length_of(origin++)) {
      single(origin, receiver, length_of(origin), 0, first);
    }
  }

  void scattering(int origin, std::int64_t count) const {
    for (int receiver = 0; receiver < members_.size(); ++receiver) {
      single(origin, receiver, count, receiver * count, 0);
    }
  }

  template <class Length>
  void pairs(const Length& length_of) const {
    std::vector<std::int64_t> filled(members_.size());
    for (int origin = 0; origin < members_.size(); ++origin) {
      std::int64_t first = 0;
      for (int receiver = 0; receiver < members_.size(); ++receiver) {
        const std::int64_t count = length_of(origin, receiver);
        single(origin, receiver, count, first, filled[receiver]);
        first += count;
        filled[receiver] += count;
      }
    }
  }

private:
  const participants& members_;
  const std::function<void(const flow&)>& take_;
};

}  // namespace

void list_flows(const signature& call, const participants& members, std::span<const std::int64_t> lengths,
                const std::function<void(const flow&)>& take) {
  const flow_lister list{members, take};
  const auto equal = [&](auto...) { return call.count; };
  switch (call.kind) {
    case collective::barrier:
      break;
    case collective::allreduce:
    case collective::reduce:
      list.shared_out(everyone, call.kind == collective::reduce ? call.root : everyone, call.count);
      break;
    case collective::reduce_scatter:
    case collective::scatter:
      list.scattering(call.kind == collective::scatter ? call.root : everyone, call.count);
      break;
    case collective::broadcast:
    case collective::transfer:
      // Among several hosts the root would send a copy to each. Shared out, it sends two at most.
      if (members.teams().size() > 2) {
        list.shared_out(call.root, everyone, call.count);
      } else {
        list.single(call.root, everyone, call.count, 0, 0);
      }
      break;
    case collective::gather:
    case collective::allgather:
      list.gathering(call.kind == collective::gather ? call.root : everyone, equal);
      break;
    case collective::allgatherv:
      list.gathering(everyone, [&](int origin) { return lengths[origin]; });
      break;
    case collective::all_to_all:
      list.pairs(equal);
      break;
    case collective::all_to_allv:
      list.pairs([&](int origin, int receiver) { return lengths[(origin * members.size()) + receiver]; });
      break;
  }
}

}  // namespace troupe
