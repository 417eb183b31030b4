#include <troupe/actors/parameters/shard/shard.hpp>
#include <troupe/actors/training/trainer/enrolment.hpp>
#include <troupe/actors/training/training.hpp>
#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/node/job_view.hpp>

#include <memory>
#include <utility>
#include <vector>

namespace troupe {

namespace {

void end_at_once(node& home, const director_actor& director) {
  message<proto::EndTraining> notice;
  notice.body.set_node(home.id());
  notice.body.set_at_once(true);
  *notice.body.mutable_cause() = to_proto(error{errc::cancelled, "the run was interrupted twice"});
  send(home, director, std::move(notice));
}

}  // namespace

future<void> enrol(node& given_home, const director_actor& director, const proto::Enrol& own) {
  node& home = *given_home.share();  // The node itself keeps this handle.
  const shard_actor shard = spawn_shard(home);
  message<proto::Enrol> request{own};
  *request.body.mutable_member() = job_view::of(home).self();
  *request.body.mutable_shard() = address_of(home, shard);
  request.body.set_timeout_nanoseconds(home.options().timeout.count());
  const auto leave = [&home, director] {
    message<proto::Leave> notice;
    // The job cannot outlast the process that holds its head, so then all leave.
    notice.body.set_node(job_view::of(home).settings().holds_head ? 0 : home.id());
    send(home, director, std::move(notice));
  };
  std::vector<std::shared_ptr<void>> deferrals{environment_of(home).defer_termination(leave)};
  const auto has_spoken = std::make_shared<bool>();
  // A node with only a shard cannot tell whether the run has checkpoints.
  if (const bool saves = own.plan().checkpoints(); saves || !own.has_trainer()) {
    deferrals.push_back(
        environment_of(home).defer_interrupt([&home, director, leave, saves, has_spoken](bool again) {
          if (again) {
            end_at_once(home, director);
            return;
          }
          if (saves && home.local_rank() == 0 && !std::exchange(*has_spoken, true)) {
            home.log(log_level::warning, saving_at_interrupt, "trainer");
          }
          leave();
        }));
  }
  const promise<> over{home};
  call_async(home, director, std::move(request), no_time_limit)
      .on_ready([&home, shard, over, has_spoken,
                 deferrals = std::move(deferrals)](const result<void>& outcome) mutable {
        if (*has_spoken && !outcome) {  // The signal may end the process before its loop hears of this.
          home.log(log_level::warning, outcome.failure().what(), "trainer");
        }
        deferrals.clear();
        std::ignore = stop_async(home, shard);
        over.complete(outcome);
      });
  return over.get_future();
}

future<void> host_shard_async(node& home) {
  return future_from([&] {
    const node_lock lock{home};
    future<void> over = find_next_director(home).then(
        [&own = *home.share()](const director_actor& director) { return enrol(own, director, {}); });
    return over.then_result([](const result<void>& outcome) {
      // Neither leaving nor a loop that ends early is a failure of this node's.
      if (!outcome && outcome.failure().code() != errc::cancelled) {
        outcome.value();
      }
    });
  });
}

}  // namespace troupe
