#include <troupe/actors/training/director/run_parts.hpp>
#include <troupe/actors/training/trainer/result_keeper.hpp>

#include <vector>

namespace troupe {
namespace {

using keeper_actor = actor<takes<proto::AskState, proto::Assignment>>;

class keeper_state {
public:
  using interface = keeper_actor;
  static constexpr const char* name = "result keeper";

  keeper_state(actor_context& /*self*/, message<proto::Assignment> last) : last_{std::move(last)} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::AskState>&) { return last_; }};
  }

private:
  message<proto::Assignment> last_;
};

const node_local<std::vector<keeper_actor>> keepers;

future<message<proto::Assignment>> ask_in_turn(actor_context& self, proto::Keepers left) {
  if (left.keepers().empty()) {
    return ready_future<message<proto::Assignment>>(
        error{errc::cancelled, "the run has ended, and no member has kept its result"});
  }
  const auto newest = handle_at<keeper_actor>(self, *left.keepers().rbegin());
  left.mutable_keepers()->RemoveLast();
  return call_async(self, newest, message<proto::AskState>{})
      .then_result(self, [&self, left](result<message<proto::Assignment>> last) {
        return last ? ready_future<message<proto::Assignment>>(std::move(last)) : ask_in_turn(self, left);
      });
}

}  // namespace

void keep_result(node& home, enrolment& part, message<proto::Assignment> last) {
  std::vector<keeper_actor>& own = keepers.on(home);
  if (std::ssize(own) == max_kept_results) {
    std::ranges::for_each(own, [&](const keeper_actor& one) { std::ignore = stop_async(home, one); });
    return;
  }
  message<proto::Keepers> notice;
  *notice.body.add_keepers() = address_of(home, own.emplace_back(spawn<keeper_state>(home, std::move(last))));
  (*own_run_parts(home).mutable_keepers())[part.run()] = notice.body.keepers(0);
  std::ignore = part.mention(std::move(notice));
}

future<message<proto::Assignment>> fetch_result(actor_context& self, enrolment& part) {
  return part.ask_for_keepers().then(
      self, [&self](const message<proto::Keepers>& all) { return ask_in_turn(self, all.body); });
}

}  // namespace troupe
