#include <troupe/messages/fail.hpp>
#include <troupe/runtime/links/link.hpp>
#include <troupe/runtime/node_core.hpp>
#include <troupe/runtime/os/os_environment.hpp>

#include <cstdlib>

namespace troupe {

std::function<node(const node_options&)>& node_core::join_override() {
  thread_local std::function<node(const node_options&)> join;
  return join;
}

node node::join(const node_options& options) {
  if (const auto& simulated = node_core::join_override()) {
    return simulated(options);
  }
  job_settings job = job_settings::from_variables(std::getenv);
  if (job.head) {
    job.address = options.listen;
    job.secret = options.secret.empty() ? secret_from_environment().value_or("") : options.secret;
    if (!job.address.empty() && job.secret.empty()) {
      refuse("a node that listens needs a secret; set TROUPE_TOKEN, or the node's option 'secret'");
    }
  } else if (!options.secret.empty() && options.secret != job.secret) {
    refuse("the node's option 'secret' differs from its job's; give it to the launcher as TROUPE_TOKEN");
  }
  return node_core::start(make_os_environment(), std::move(job), options);
}

node::~node() {
  if (owner_ && core_) {
    core_->leave();
  }
}

int node::rank() const {
  return node_core::of(*this).job().rank;
}

int node::size() const {
  return node_core::of(*this).job().size;
}

std::vector<int> node::members() const {
  std::vector<int> ranks;
  for (const auto& [rank, member] : node_access(*this)->members()) {
    ranks.push_back(rank);
  }
  return ranks;
}

const std::string& node::address() const {
  return node_core::of(*this).self().address();
}

std::string_view node::lane_to(int rank) const {
  const node_access core{*this};
  const link* connection = core->link_to(rank);
  return connection != nullptr ? connection->pipe().name() : "none";
}

// NOLINTNEXTLINE(readability-make-member-function-const): it acts on the job.
future<void> node::barrier_async() {
  return detail::future_access::transform(
      node_core::of(*this).gather("barrier", {}, true),
      [](const result<std::vector<std::string>>& all) { std::ignore = all.value(); });
}

future<loss> node::next_loss() {
  return node_access(*this)->next_loss();
}

// NOLINTNEXTLINE(readability-make-member-function-const): it acts on the job.
void node::recovered(int rank) {
  node_core::of(*this).report_recovery(rank);
}

time_point node::now() const {
  return home()->now();
}

void node::sleep(duration delay) {
  const auto woken = std::make_shared<detail::future_state<void>>(home());
  node_access(*this)->home()->after(delay, [woken] { woken->complete({}); });
  future{woken}.get();
}

disk& node::disk() {
  return home()->disk();
}

const std::shared_ptr<environment>& node::home() const {
  return node_core::of(*this).home();
}

void node::start_offload(std::function<void()> work, std::function<void()> done) {
  const node_access core{*this};
  std::ignore = core->messaging();
  core->home()->offload(std::move(work), std::move(done));
}

}  // namespace troupe
