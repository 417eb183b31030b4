#pragma once

#include <troupe/actors/collectives/algorithms/pipeline.hpp>
#include <troupe/actors/collectives/algorithms/signature_exchange.hpp>

#include <deque>
#include <optional>
#include <vector>

namespace troupe {

/// One position's calls on one queue, which it carries out one after another: first the signature exchange,
/// and then whatever did not ride with it. It has no clock and no thread.
class call_queue {
public:
  call_queue(queue_id id, participants members, int position)
      : id_{id}, members_{std::move(members)}, position_{position} {}

  void submit(request& call) { queue_.push_back(&call); }
  void take(chunk_transport& transport, parcel received);
  [[nodiscard]] std::byte* landing_for(const note& head, std::size_t size) {
    return head.sequence == sequence_ && phase_ == phase::flowing ? pipeline_.landing_for(head, size)
                                                                  : nullptr;
  }
  void on_room() { pipeline_.retry(); }

  /// Does all that it can. Returns a call that has its outcome, or null when it has to wait.
  [[nodiscard]] request* advance(chunk_transport& transport);

  /// A member has left after `completed` calls, so the later ones fail.
  void end_after(std::uint64_t completed, const error& cause);

  /// Gives all calls `cause` as their outcome, and returns them.
  [[nodiscard]] std::deque<request*> abandon(const error& cause);

  [[nodiscard]] const participants& members() const noexcept { return members_; }
  [[nodiscard]] std::uint64_t completed() const noexcept { return sequence_; }
  [[nodiscard]] std::uint64_t submitted() const noexcept { return sequence_ + queue_.size(); }
  [[nodiscard]] std::uint64_t progress() const noexcept { return pipeline_.progress(); }

  /// Whether another rank has opened the next call, and this one has not made it.
  [[nodiscard]] bool is_awaited() const noexcept { return queue_.empty() && !inbox_.empty(); }

  /// Whether others may have finished the current call.
  [[nodiscard]] bool is_under_way() const noexcept {
    return position_ == members_.hub() ? phase_ == phase::flowing : phase_ != phase::idle;
  }

  [[nodiscard]] std::string describe(const signature& call) const;

  /// Null if no call is under way.
  [[nodiscard]] const request* current() const noexcept { return queue_.empty() ? nullptr : queue_.front(); }

private:
  enum class phase : std::uint8_t { idle, comparing, flowing, on_cards };

  [[nodiscard]] call_port port(chunk_transport& transport) const;
  [[nodiscard]] std::optional<result<void>> step(const call_port& way, request* own);
  [[nodiscard]] error disagreement() const;
  void deliver_reduced(request& own);
  void read_records();
  [[nodiscard]] array_spec note_offsets(request& own) const;
  void start_on_cards(request& own);
  void start_flows(const call_port& way, request* own);

  queue_id id_;
  participants members_;
  int position_;
  std::deque<request*> queue_;
  std::uint64_t sequence_ = 0;
  phase phase_ = phase::idle;
  std::optional<std::pair<std::uint64_t, error>> end_;

  std::vector<parcel>
      inbox_;  // What has come early: at most a window of this call, and the next one's signature.
  signature_exchange signatures_;
  std::vector<std::int64_t> lengths_;     // Those that the ranks declared.
  std::vector<const std::byte*> ridden_;  // Each rank's input, if it rode with the signature exchange.
  pipeline pipeline_;
};

}  // namespace troupe
