// `node::join` is in assembly/, which knows what runs on a job's head.

#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/messaging/router.hpp>
#include <troupe/runtime/node/loss_tracker.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/watch/node_status.hpp>

namespace troupe {

const std::shared_ptr<environment>& detail::loop_of(const node& home) {
  return node_core::of(home).loop();
}

std::shared_ptr<void>& detail::local_value(node& home, const void* variable) {
  return node_core::of(home).local_value(variable);
}

environment& environment_of(const node& home) {
  return *detail::loop_of(home);
}

data_plane& data_plane::of(const node& home) {
  return node_core::of(home).links();
}

node::~node() {
  if (owner_ && core_) {
    core_->leave();
  }
}

// NOLINTBEGIN(readability-make-member-function-const): they act on the job.
void node::leave() {
  detail::check_may_block().value();
  if (detail::running_actor() != nullptr) {
    fail(errc::invalid_state, "an actor cannot make its node leave, which waits for that actor to end");
  }
  node_core::of(*this).leave();
}

bool node::has_left() const {
  return node_access(*this)->has_left();
}

void node::stay_until(future<void> done) {
  node_access(*this)->stay_until(std::move(done));
}

std::shared_ptr<node> node::share() {
  node_core& core = node_core::of(*this);
  return {core.shared_from_this(), &core.handle()};
}

const node_options& node::options() const {
  return node_core::of(*this).options();
}

std::uint64_t node::id() const {
  return job_view::of(*this).self().node();
}

int node::rank() const {
  return job_view::of(*this).settings().rank;
}

int node::local_rank() const {
  return job_view::of(*this).settings().local_rank.value_or(0);
}

int node::size() const {
  return job_view::of(*this).settings().size;
}

std::vector<int> node::members() const {
  std::vector<int> ranks;
  for (const auto& [rank, member] : node_access(*this)->job().members()) {
    ranks.push_back(rank);
  }
  return ranks;
}

const std::string& node::address() const {
  return job_view::of(*this).self().address();
}

std::string_view node::lane_to(int rank) const {
  const node_access core{*this};
  const link* connection = core->links().link_to(core->job().node_of_rank(rank).value());
  return connection != nullptr ? connection->pipe().name() : "none";
}

future<void> node::barrier_async() {
  return future_from([&] {
    const node_access core{*this};
    const std::shared_ptr<void> entered = core->status().enter_barrier();
    message<proto::Gather> request;
    request.body.set_node(id());
    request.body.set_key("barrier");
    request.body.set_survivors(true);
    request.body.set_number(core->job().barriers());
    // A barrier counts even if its caller has stopped waiting.
    const promise<> passed{*this};
    call_membership(*this, request, no_time_limit)
        .on_ready([&job = core->job(), number = request.body.number(), passed](const auto& outcome) {
          job.note_barriers(outcome ? number + 1 : 0);
          passed.complete(outcome ? result<void>{} : outcome.failure());
        });
    return passed.get_future().then([entered] {});
  });
}

future<loss> node::next_loss_async() {
  return future_from([&] { return node_access(*this)->losses().next_loss(); });
}

void node::recovered(int rank) {
  message<proto::Recovered> notice;
  notice.body.set_rank(rank);
  std::ignore = call_membership(*this, std::move(notice), no_time_limit);
}

void node::log(log_level level, std::string_view text, std::string_view source) const {
  node_core::of(*this).log(level, text, source);
}

time_point node::now() const {
  return environment_of(*this).now();
}

future<void> node::sleep_async(duration delay) {
  return future_from([&] {
    const node_access core{*this};
    const promise<> woken{*this};
    core->messaging().loop()->after(delay, [woken] { woken.complete(); });
    return woken.get_future();
  });
}

std::uint64_t node::random_number() {
  return node_access(*this)->loop()->random_number();
}

disk& node::disk() {
  return environment_of(*this).disk();
}

array node::allocate(array_spec spec) {
  const node_access core{*this};
  link_table& links = core->links();
  const auto shares = [](const auto& entry) { return entry.second->shares_memory(); };
  const bool useful =
      std::ranges::any_of(links.member_links(), shares) || std::ranges::any_of(links.guest_links(), shares);
  return useful ? links.segments().allocate(std::move(spec)) : array::zeros(std::move(spec));
}

caf::actor_system& node::actor_system() {
  return node_access(*this)->messaging().caf().system();
}

void node::start_offload(std::function<void()> work, std::function<void()> done, offload_start when) {
  const node_access core{*this};
  environment& loop = *core->messaging().loop();
  when == offload_start::at_once ? loop.offload(std::move(work), std::move(done))
                                 : loop.offload_in_turn(std::move(work), std::move(done));
}
// NOLINTEND(readability-make-member-function-const)

}  // namespace troupe
