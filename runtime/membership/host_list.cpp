#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/membership/host_list.hpp>

#include <algorithm>
#include <tuple>

namespace troupe {

host_list::host_list(int hosts, int size, const proto::Member& head)
    : hosts_{hosts}, ranks_{size}, head_{head.node()}, dealt_{hosts == 1} {
  if (dealt_) {
    launchers_[head_] = {.host = head.host(), .end_on_host = size};
  }
}

proto::Hosts host_list::describe() const {
  proto::Hosts saved;
  saved.set_at_start(hosts_);
  saved.set_served(hosts_served_);
  saved.set_ranks(ranks_);
  for (const auto& [node, own] : launchers_) {
    proto::Hosts::Launcher& entry = *saved.add_launchers();
    entry.set_node(node);
    entry.set_host(own.host);
    entry.set_first(own.ranks.first);
    entry.set_end(own.ranks.end);
    entry.set_end_on_host(own.end_on_host);
  }
  return saved;
}

void host_list::restore(const proto::Hosts& saved) {
  dealt_ = true;
  hosts_ = saved.at_start();
  hosts_served_ = saved.served();
  ranks_ = saved.ranks();
  launchers_.clear();
  for (const proto::Hosts::Launcher& entry : saved.launchers()) {
    launchers_[entry.node()] = {{entry.first(), entry.end()}, entry.host(), entry.end_on_host()};
  }
}

proto::Reserved host_list::deal(const proto::Reserve& request) {
  proto::Reserved given;
  given.set_first(ranks_);
  given.set_host(hosts_served_++);
  ranks_ += request.ranks();
  for (const auto& [node, other] : launchers_) {
    if (other.host == request.launcher().host()) {
      given.set_first_on_host(std::max(given.first_on_host(), other.end_on_host));
    }
  }
  launchers_[request.launcher().node()] = {
      {given.first(), ranks_}, request.launcher().host(), given.first_on_host() + request.ranks()};
  given.set_size(ranks_);
  return given;
}

void host_list::reserve(const proto::Reserve& request, responder<proto::Reserved> respond,
                        const std::function<void(int)>& on_dealt) {
  if (request.hosts() != 0 && request.hosts() != hosts_) {
    respond(
        make_error(errc::invalid_argument, "--hosts is {} here, and {} in the job", request.hosts(), hosts_));
    return;
  }
  if (dealt_ && request.hosts() != 0 &&
      std::ssize(launchers_) >= hosts_) {  // It may be meant for another job.
    respond(make_error(errc::invalid_argument,
                       "the job has all of its --hosts {}; to add this host to it, leave that flag out",
                       hosts_));
    return;
  }
  if (dealt_) {
    respond(deal(request));
    return;
  }
  waiting_.emplace_back(request, std::move(respond));
  const auto is_head = [this](const auto& entry) { return entry.first.launcher().node() == head_; };
  if (std::ssize(waiting_) < hosts_ || std::ranges::none_of(waiting_, is_head)) {
    return;
  }
  dealt_ = true;
  auto all = std::exchange(waiting_, {});
  std::ranges::stable_sort(
      all, {}, [&](const auto& entry) { return std::tuple{!is_head(entry), entry.first.launcher().host()}; });
  std::vector<proto::Reserved> answers(all.size());
  proto::Reserved common;
  for (std::size_t i = 0; i < all.size(); ++i) {
    const proto::Reserve& asked = all[i].first;
    answers[i] = deal(asked);
    common.set_trainers(common.trainers() + asked.trainers());
    if (answers[i].first() == 0) {
      common.set_meeting_point(asked.meeting_point());
    }
  }
  common.set_size(ranks_);
  on_dealt(ranks_);
  for (std::size_t i = 0; i < all.size(); ++i) {
    answers[i].MergeFrom(common);
    all[i].second(answers[i]);
  }
}

int host_list::missing() const {
  const auto others = std::ranges::count_if(
      waiting_, [this](const auto& entry) { return entry.first.launcher().node() != head_; });
  return dealt_ ? 0 : std::max(0, hosts_ - 1 - static_cast<int>(others));
}

bool host_list::hand_over(int size) {
  const bool is_free = dealt_ && ranks_ == 0;
  ranks_ = is_free ? size : ranks_;
  return is_free;
}

host_list::rank_range host_list::remove(std::uint64_t launcher) {
  std::erase_if(waiting_,
                [launcher](const auto& entry) { return entry.first.launcher().node() == launcher; });
  const auto found = launchers_.extract(launcher);
  return found ? found.mapped().ranks : rank_range{};
}

}  // namespace troupe
