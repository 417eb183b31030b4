#include <troupe/actors/parameters/shard.hpp>
#include <troupe/actors/training/enrolment.hpp>
#include <troupe/actors/training/training.hpp>
#include <troupe/messages/failure.hpp>
#include <troupe/runtime/messaging/addresses.hpp>

#include <memory>
#include <utility>
#include <vector>

namespace troupe {

using detail::future_access;

namespace {

void end_at_once(node_core& core, const director_actor& director) {
  message<proto::EndTraining> notice;
  notice.body.set_node(core.self().node());
  notice.body.set_at_once(true);
  *notice.body.mutable_cause() = to_proto(error{errc::cancelled, "the run was interrupted twice"});
  send(core.handle(), director, std::move(notice));
}

}  // namespace

future<void> enrol(node& home, const director_actor& director, const proto::Enrol& own) {
  node_core& core = node_core::of(home);
  const shard_actor shard = spawn_shard(home);
  message<proto::Enrol> request{own};
  *request.body.mutable_member() = core.self();
  *request.body.mutable_shard() = address_of(home, shard);
  request.body.set_timeout_nanoseconds(core.options().timeout.count());
  const auto leave = [&core, director] {
    message<proto::Leave> notice;
    // The job cannot outlast the process that holds its head, so then all leave.
    notice.body.set_node(core.job().holds_head ? 0 : core.self().node());
    send(core.handle(), director, std::move(notice));
  };
  std::vector<std::shared_ptr<void>> deferrals{core.home()->defer_termination(leave)};
  const auto has_spoken = std::make_shared<bool>();
  // A node with only a shard cannot tell whether the run has checkpoints.
  if (const bool saves = own.plan().checkpoints(); saves || !own.has_trainer()) {
    deferrals.push_back(core.home()->defer_interrupt([&core, director, leave, saves, has_spoken](bool again) {
      if (again) {
        end_at_once(core, director);
        return;
      }
      if (saves && core.job().local_rank.value_or(0) == 0 && !std::exchange(*has_spoken, true)) {
        core.log(log_level::warning, saving_at_interrupt, "trainer");
      }
      leave();
    }));
  }
  const auto over = std::make_shared<detail::future_state<void>>(core.home());
  future_access::when_ready(
      detail::typed_call(home, director, std::move(request), detail::patience::unlimited),
      [&core, shard, over, has_spoken,
       deferrals = std::move(deferrals)](const result<void>& outcome) mutable {
        if (*has_spoken && !outcome) {  // The signal may end the process before its loop hears of this.
          core.log(log_level::warning, outcome.failure().what(), "trainer");
        }
        deferrals.clear();
        // The node may be gone.
        std::ignore = detail::attempt([&] { std::ignore = stop_async(core.handle(), shard); });
        over->complete(outcome);
      });
  return future{over};
}

future<void> host_shard_async(node& home) {
  const node_access core{home};
  future<void> over = future_access::chain(
      find_next_director(home),
      [&own = core->handle()](const director_actor& director) { return enrol(own, director, {}); });
  return future_access::transform(std::move(over), [](const result<void>& outcome) {
    // Neither leaving nor a loop that ends early is a failure of this node's.
    if (!outcome && outcome.failure().code() != errc::cancelled) {
      outcome.value();
    }
  });
}

}  // namespace troupe
