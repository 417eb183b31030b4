#include <troupe/messages/fail.hpp>
#include <troupe/runtime/links/link.hpp>
#include <troupe/runtime/node_core.hpp>
#include <troupe/runtime/os/os_environment.hpp>
#include <troupe/runtime/settings/secret.hpp>
#include <troupe/runtime/settings/settings.hpp>

#include <cstdio>

namespace troupe {

std::function<node(const node_options&)>& node_core::join_override() {
  thread_local std::function<node(const node_options&)> join;
  return join;
}

node node::join(const node_options& options) {
  if (const auto& simulated = node_core::join_override()) {
    return simulated(options);
  }
  job_settings job = read_settings(process_variables(), options);
  if (!job.address.empty()) {
    ensure_secret(job);
  }
  if (!job.head) {  // A launcher reads it through a pipe, where lines would wait, and be lost with the
                    // process.
    std::ignore = std::setvbuf(stdout, nullptr, _IOLBF, 0);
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

int node::local_rank() const {
  return node_core::of(*this).job().local_rank.value_or(0);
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
  ++node_access(*this)->barriers.entered;
  node_core& core = node_core::of(*this);
  return detail::future_access::transform(core.gather("barrier", {}, true),
                                          [&core](const result<std::vector<std::string>>& all) {
                                            ++core.barriers.passed;
                                            std::ignore = all.value();
                                          });
}

future<loss> node::next_loss_async() {
  return node_access(*this)->next_loss();
}

// NOLINTNEXTLINE(readability-make-member-function-const): it acts on the job.
void node::recovered(int rank) {
  node_core::of(*this).report_recovery(rank);
}

void node::log(log_level level, std::string_view text) const {
  node_core::of(*this).log(level, text);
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
