#include <troupe/runtime/links/address.hpp>
#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/node/loss_tracker.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/watch/diagnosis.hpp>
#include <troupe/runtime/watch/observer.hpp>
#include <troupe/runtime/watch/timeline_file.hpp>

#include <map>
#include <set>
#include <vector>

namespace troupe {
namespace {

constexpr duration answer_limit = std::chrono::seconds{1};

class observer_state {
public:
  using interface = observer_actor;
  static constexpr const char* name = "observer";

  observer_state(actor_context& self, std::shared_ptr<timeline_file> file)
      : self_{self}, core_{node_core::of(self)}, file_{std::move(file)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::DescribeJob>&) {
              askers_.emplace_back(self_);
              if (askers_.size() == 1) {
                ask_nodes();
              }
              return later<proto::JobStatus>;
            },
            [this](const message<proto::ReadClock>&) {
              message<proto::ClockReading> reading;
              reading.body.set_nanoseconds(self_.node().now().time_since_epoch().count());
              return reading;
            },
            [this](message<proto::TimelinePart>& part) {
              write(std::move(part.body), deferred<>{self_});
              return later<>;
            }};
  }

private:
  void ask_nodes() {
    cancel_timer_ = self_.after(answer_limit, [this] { answer(); });
    for (const auto& [rank, member] : core_.job().members()) {
      const std::uint64_t id = member.node();
      if (!asked_.insert(id).second) {  // So that calls to a frozen node do not pile up.
        continue;
      }
      call_async(self_, agent_on(self_, id), message<proto::DescribeNode>{}, no_time_limit)
          .then(
              self_,
              [this, id](message<proto::NodeStatus> said) {
                if (!askers_.empty()) {
                  answers_[id] = std::move(said.body);
                }
                settle(id);
              },
              [this, id](const error&) { settle(id); });
    }
    settle(0);
  }

  void settle(std::uint64_t node) {
    asked_.erase(node);
    if (asked_.empty() && !askers_.empty()) {
      answer();
    }
  }

  void answer() {
    cancel_timer_();
    message<proto::JobStatus> job;
    for (const auto& [rank, member] : core_.job().members()) {
      proto::NodeStatus& entry = *job.body.add_nodes();
      if (const auto said = answers_.extract(member.node())) {
        entry = std::move(said.mapped());
        entry.set_answered(true);
      } else {
        *entry.mutable_member() = member;
      }
    }
    answers_.clear();
    job.body.set_size(core_.job().settings().size);
    job.body.mutable_missing()->Add(core_.job().awaited().ranks.begin(), core_.job().awaited().ranks.end());
    job.body.set_missing_hosts(core_.job().awaited().hosts);
    job.body.set_lost(core_.losses().members_lost());
    job.body.set_encrypted(
        !core_.job().settings().tls.empty() ||
        !(core_.job().settings().plain_text || is_loopback(host_of(core_.job().settings().address))));
    job.body.set_refused_connections(self_.node().rank() < 0 ? core_.links().refused_connections() : 0);
    diagnose(job.body);
    for (const auto& call : std::exchange(askers_, {})) {
      call.reply(job);
    }
  }

  void write(proto::TimelinePart part, const deferred<>& call) {
    if (!file_) {
      call.fail({errc::invalid_state, "the job writes no timeline"});
      return;
    }
    self_.node()
        .offload([file = file_, part = std::move(part)] { file->append(part); }, offload_start::at_once)
        .then(
            self_, [call] { call.reply(); },
            [this, call](const error& cause) {
              if (std::exchange(file_, nullptr)) {
                core_.log(log_level::warning, cause.during("the timeline ends here").what());
              }
              call.fail(cause);
            });
  }

  actor_context& self_;
  node_core& core_;
  std::shared_ptr<timeline_file> file_;
  std::vector<deferred<proto::JobStatus>> askers_;
  std::set<std::uint64_t> asked_;  // The nodes that have yet to answer.
  std::map<std::uint64_t, proto::NodeStatus> answers_;
  std::function<void()> cancel_timer_;
};

}  // namespace

void spawn_observer(node& head) {
  const std::filesystem::path& trace = job_view::of(head).settings().trace;
  start_service<observer_state>(head,
                                trace.empty() ? nullptr : std::make_shared<timeline_file>(trace, head.now()));
}

observer_actor observer_on(node& home, std::uint64_t head) {
  return service_on<observer_actor>(home, head, observer_state::name);
}

}  // namespace troupe
