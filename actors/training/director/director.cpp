#include <troupe/actors/recovery/head_actors.hpp>
#include <troupe/actors/training/director/director.hpp>
#include <troupe/actors/training/director/run_control.hpp>

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace troupe {
namespace {

constexpr const char* director_offer = "troupe/director";

/// On a head that has followed another, it first waits for the run's members to enrol again.
class director_state {
public:
  using interface = director_actor;
  static constexpr const char* name = "director";

  director_state(actor_context& self, int run)
      : self_{self}, history_{run_history::of(self, run)}, awaited_{history_.enrolled}, run_{self, run} {
    for (const std::uint64_t node : awaited_) {
      watch_node(self_, node, [this, node](const error&) { stop_awaiting(node); });
    }
    if (awaited_.empty()) {
      take_over();
    }
  }

  interface::behavior_type make_behavior() {
    return {
        [this](const message<proto::Enrol>& in) {
          const deferred<> call{self_};
          if (!awaited_.empty()) {
            returned_.push_back({in.body, call});
          } else {
            run_.enrol(in.body, call);
          }
          return later<>;
        },
        [this](const message<proto::CaughtUp>& in) { stop_awaiting(in.body.node()); },
        [this](const message<proto::Ready>& in) { in_turn([this, in] { run_.note(in.body); }); },
        [this](const message<proto::Meet>& in) {
          in_turn([this, in, call = deferred<proto::LoopState>{self_}] { run_.meet(in.body, call); });
          return later<proto::LoopState>;
        },
        [this](const message<proto::AtSlice>& in) { run_.note(in.body); },
        [this](const message<proto::FirstStepApplied>& in) { run_.note(in.body); },
        [this](const message<proto::Pace>& in) { run_.note(in.body); },
        [this](const message<proto::Keepers>& in) { run_.note(in.body); },
        [this](const message<proto::AskKeepers>&) { return message<proto::Keepers>{run_.keepers()}; },
        [this](const message<proto::Leave>& in) { in_turn([this, in] { run_.leave(in.body.node()); }); },
        [this](const message<proto::EndTraining>& in) { in_turn([this, in] { run_.end_part(in.body); }); }};
  }

private:
  void in_turn(std::function<void()> work) {
    awaited_.empty() ? work() : static_cast<void>(held_.emplace_back(std::move(work)));
  }

  void stop_awaiting(std::uint64_t node) {
    if (awaited_.erase(node) > 0 && awaited_.empty()) {
      take_over();
    }
  }

  void take_over() {
    run_.start(history_, std::exchange(returned_, {}),
               [this] { std::ranges::for_each(std::exchange(held_, {}), [](const auto& work) { work(); }); });
  }

  actor_context& self_;
  run_history history_;
  std::set<std::uint64_t> awaited_;
  std::vector<run_control::open_enrolment> returned_;
  std::vector<std::function<void()>> held_;
  run_control run_;
};

/// On the head, by run. Each stays, to tell latecomers how its run ended.
const node_local<std::map<std::string, director_actor>> directors;

}  // namespace

void offer_directors(node& head) {
  offer_actor(head, director_offer, [](node& home, const std::string& run) {
    director_actor& director = directors.on(home)[run];
    if (!director) {
      director = spawn<director_state>(home, std::stoi(run));
    }
    return address_of(home, director);
  });
}

future<director_actor> find_director(node& home, int run) {
  return find_on_head<director_actor>(home, director_offer, std::to_string(run));
}

void suspend_runs(node& head) {
  const node_lock lock{head};
  for (const auto& [run, director] : directors.on(head)) {
    send(head, director, message<proto::Leave>{});
  }
}

}  // namespace troupe
