#include <troupe/cli/train/monitor.hpp>

#include <algorithm>
#include <vector>

namespace troupe::cli {
namespace {

using report = message<proto::TrainReport>;

struct monitor_state {
  using interface = monitor_actor;
  static constexpr const char* name = "monitor";

  monitor_state(actor_context& context, proto::TrainJob given, std::function<void(report)> forward)
      : self{context}, job{std::move(given)}, on_report{std::move(forward)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::GetTrainJob>& request) -> answer<proto::TrainJob> {
              if (is_complete || !request.body.complete()) {
                return message<proto::TrainJob>{job};
              }
              early_workers.emplace_back(self);
              return later<proto::TrainJob>;
            },
            [this](message<proto::TrainJob>& complete) {
              job = std::move(complete.body);
              is_complete = true;
              std::ranges::for_each(std::exchange(early_workers, {}),
                                    [this](const auto& call) { call.reply({job}); });
            },
            [this](report& received) { on_report(std::move(received)); },
            [this](const message<proto::AwaitOutcome>&) {
              waiting.emplace_back(self);
              return later<proto::TrainReport>;
            },
            [this](const message<proto::TellOutcome>& last) {
              std::ranges::for_each(waiting, [&](const auto& call) { call.reply({last.body.outcome()}); });
            }};
  }

  actor_context& self;
  proto::TrainJob job;
  bool is_complete = false;
  std::vector<deferred<proto::TrainJob>> early_workers;
  std::function<void(report)> on_report;
  std::vector<deferred<proto::TrainReport>> waiting;
};

}  // namespace

monitor_actor spawn_monitor(node& head, const proto::TrainJob& job, std::function<void(report)> on_report) {
  const monitor_actor monitor = spawn<monitor_state>(head, job, std::move(on_report));
  give_name(head, monitor, monitor_name);
  return monitor;
}

}  // namespace troupe::cli
