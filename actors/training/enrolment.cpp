#include <troupe/actors/parameters/shard.hpp>
#include <troupe/actors/training/enrolment.hpp>
#include <troupe/actors/training/training.hpp>
#include <troupe/runtime/messaging/addresses.hpp>

#include <utility>

namespace troupe {

using detail::future_access;

future<void> enrol(node& home, const director_actor& director, const proto::Enrol& own) {
  node_core& core = node_core::of(home);
  const shard_actor shard = spawn_shard(home);
  message<proto::Enrol> request{own};
  *request.body.mutable_member() = core.self();
  *request.body.mutable_shard() = address_of(home, shard);
  request.body.set_timeout_nanoseconds(core.options().timeout.count());
  std::shared_ptr<void> deferral = core.home()->defer_termination([&core, director] {
    message<proto::Leave> notice;
    // The job cannot outlast the process that holds its head, so then all leave.
    notice.body.set_node(core.job().holds_head ? 0 : core.self().node());
    send(core.handle(), director, std::move(notice));
  });
  const auto over = std::make_shared<detail::future_state<void>>(core.home());
  future_access::when_ready(
      detail::typed_call(home, director, std::move(request), detail::patience::unlimited),
      [&core, shard, over, deferral = std::move(deferral)](const result<void>& outcome) mutable {
        deferral.reset();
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
