#include <troupe/messages/fail.hpp>
#include <troupe/runtime/membership/host_list.hpp>

#include <algorithm>
#include <tuple>

namespace troupe {

proto::Reserved host_list::deal(const proto::Reserve& request) {
  proto::Reserved given;
  given.set_first(ranks_);
  given.set_host(hosts_served_++);
  ranks_ += request.ranks();
  ranges_[request.launcher().node()] = {given.first(), ranks_};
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

bool host_list::hand_over(int size) {
  const bool is_free = dealt_ && ranks_ == 0;
  ranks_ = is_free ? size : ranks_;
  return is_free;
}

host_list::rank_range host_list::remove(std::uint64_t launcher) {
  std::erase_if(waiting_,
                [launcher](const auto& entry) { return entry.first.launcher().node() == launcher; });
  const auto found = ranges_.extract(launcher);
  return found ? found.mapped() : rank_range{};
}

}  // namespace troupe
