#include <troupe/actors/recovery/head_actors.hpp>
#include <troupe/actors/training/director/director.hpp>
#include <troupe/actors/training/director/run_control.hpp>

#include <map>
#include <string>

namespace troupe {
namespace {

constexpr const char* director_offer = "troupe/director";

class director_state {
public:
  using interface = director_actor;
  static constexpr const char* name = "director";

  explicit director_state(actor_context& self) : self_{self}, run_{self} {}

  interface::behavior_type make_behavior() {
    return {[this](const message<proto::Enrol>& in) {
              run_.enrol(in.body, deferred<>{self_});
              return later<>;
            },
            [this](const message<proto::Ready>& in) { run_.note(in.body); },
            [this](const message<proto::Meet>& in) {
              run_.meet(in.body, deferred<proto::LoopState>{self_});
              return later<proto::LoopState>;
            },
            [this](const message<proto::AtSlice>& in) { run_.note(in.body); },
            [this](const message<proto::FirstStepApplied>& in) { run_.note(in.body); },
            [this](const message<proto::Pace>& in) { run_.note(in.body); },
            [this](const message<proto::Keepers>& in) { run_.note(in.body); },
            [this](const message<proto::AskKeepers>&) { return message<proto::Keepers>{run_.keepers()}; },
            [this](const message<proto::Leave>& in) { run_.leave(in.body.node()); },
            [this](const message<proto::EndTraining>& in) { run_.end_part(in.body); }};
  }

private:
  actor_context& self_;
  run_control run_;
};

struct run_list {
  int entered = 0;  // By this node.
  std::map<std::string, director_actor>
      directors;  // On the head. Each stays, to tell latecomers how its run ended.
};
const node_local<run_list> runs;

}  // namespace

void offer_directors(node& head) {
  offer_actor(head, director_offer, [](node& home, const std::string& run) {
    director_actor& director = runs.on(home).directors[run];
    if (!director) {
      director = spawn<director_state>(home);
    }
    return address_of(home, director);
  });
}

future<director_actor> find_next_director(node& home) {
  if (home.options().topology == topology::star && home.size() > 1) {
    return ready_future<director_actor>(
        error{errc::invalid_argument,
              "the members of a training run need links to each other, so they cannot form a star"});
  }
  return find_on_head<director_actor>(home, director_offer, std::to_string(++runs.on(home).entered));
}

void suspend_runs(node& head) {
  const node_lock lock{head};
  for (const auto& [run, director] : runs.on(head).directors) {
    send(head, director, message<proto::Leave>{});
  }
}

}  // namespace troupe
