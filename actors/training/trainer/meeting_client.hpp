#pragma once

#include <troupe/actors/training/trainer/enrolment.hpp>

#include <functional>
#include <optional>
#include <vector>

namespace troupe {

/// A trainer's side of the director's meetings, and the loop's state that it can hand over there. A loop that
/// gives its state on demand is asked for it by an answer to the call in which it waits, and comes back with
/// another call.
class meeting_client {
public:
  using step_call = deferred<proto::StepTaken>;
  /// Gets the loop's call, and any state that the director has sent along.
  using on_end = std::function<void(const step_call&, const result<message<proto::LoopState>>&)>;

  explicit meeting_client(actor_context& self) : self_{self} {}

  /// The newest that the loop has given or been given. It may have no arrays.
  [[nodiscard]] const message<proto::LoopState>& state() const noexcept { return state_; }
  void keep(message<proto::LoopState> state) { state_ = std::move(state); }

  /// With `outline`, the loop can be asked for the first array of that state.
  void attend(enrolment& part, proto::Meet request, std::optional<message<proto::LoopState>> outline,
              const step_call& call, on_end done);

  /// The trainer starts from a step, as if it had been through the meeting of that `meeting_number`.
  void restart_after(std::int64_t number);
  void describe(proto::Standing& standing) const;

  void ask_for_state(const deferred<proto::LoopState>& call);
  void take_state(const array& bytes, const step_call& call);
  /// The loop has ended, so whoever waits gets the state that there is.
  void stop_asking();

private:
  struct meeting {
    std::optional<message<proto::LoopState>> wanted;  // Until the loop has given it.
    std::optional<step_call> call;                    // Absent while the loop makes its state.
    on_end done;
    std::optional<result<message<proto::LoopState>>> outcome;
    bool has_gone_back = false;
  };

  void end_if_due();

  actor_context& self_;
  message<proto::LoopState> state_;
  std::optional<meeting> meeting_;
  std::int64_t passed_ = -1;
  std::vector<deferred<proto::LoopState>> asking_;
};

}  // namespace troupe
