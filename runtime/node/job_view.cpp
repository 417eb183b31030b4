#include <troupe/runtime/links/link_table.hpp>
#include <troupe/runtime/node/job_view.hpp>
#include <troupe/runtime/node/node_core.hpp>

namespace troupe {

const job_view& job_view::of(const node& home) {
  return node_core::of(home).job();
}

const link_table& job_view::links() const {
  if (links_ == nullptr) {
    throw node_core::gone();
  }
  return *links_;
}

duration job_view::failure_timeout() const {
  return links().failure_timeout();
}

std::map<int, proto::Member> job_view::members() const {
  std::map<int, proto::Member> all{{self_.rank(), self_}};
  for (const auto& [id, connection] : links().member_links()) {
    all.emplace(connection->peer().rank(), connection->peer());
  }
  all.erase(launcher_rank);
  return all;
}

result<std::uint64_t> job_view::node_of_rank(int rank) const {
  const auto& linked = links().member_links();
  if (rank == self_.rank()) {
    return self_.node();
  }
  for (const auto& [id, connection] : linked) {
    if (connection->peer().rank() == rank) {
      return id;
    }
  }
  if (const auto absent = absent_.find(rank); absent != absent_.end()) {
    return absent->second;
  }
  // All of these were there when the job formed.
  if (rank >= 0 && rank < settings_.size) {
    return make_error(errc::lost_peer, "rank {} had gone before this process joined the job", rank);
  }
  return make_error(errc::not_found, "rank {} is not in this job of {}", rank, settings_.size);
}

}  // namespace troupe
