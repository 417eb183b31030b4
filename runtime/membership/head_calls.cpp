#include <troupe/runtime/membership/head_calls.hpp>
#include <troupe/runtime/membership/membership.hpp>
#include <troupe/runtime/node/node_core.hpp>
#include <troupe/runtime/node/succession.hpp>

#include <algorithm>

namespace troupe {

future<void> detail::await_head(node& home) {
  return node_access(home)->heads().await_head();
}

int detail::heads_lost(node& home) {
  return node_access(home)->heads().heads_lost();
}

future<void> await_records(node& head) {
  const node_access core{head};
  if (!core->job().settings().head || core->job().log().folders().empty()) {
    return ready_future();
  }
  return future_from(
      [&] { return call_async(head, membership_of(head), message<proto::AwaitRecords>{}, no_time_limit); });
}

void tell_new_heads(node& home, const std::string& key, std::function<std::string()> recollect) {
  node_access(home)->heads().add_recollection(key, std::move(recollect));
}

std::map<std::uint64_t, std::string> recollections(node& head, const std::string& key) {
  const node_access core{head};
  return core->job().notes()[key];
}

const proto::JobRecord::Folder* inherited_folder(node& head, const std::string& run) {
  const proto::JobRecord* record = job_view::of(head).settings().heritage.get();
  if (record == nullptr) {
    return nullptr;
  }
  const auto found = std::ranges::find(record->folders(), run, &proto::JobRecord::Folder::run);
  return found != record->folders().end() ? &*found : nullptr;
}

}  // namespace troupe
