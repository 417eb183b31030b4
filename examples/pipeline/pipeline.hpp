#pragma once

#include <troupe/actors/collectives/group.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/parameter_client.hpp>
#include <troupe/kernels/backward.hpp>
#include <troupe/runtime/actor_group.hpp>

#include <pipeline/messages.pb.h>

namespace pipeline {
using namespace troupe;

constexpr std::int64_t width = 8;
const array_spec bias{element_type::float32, {width}}, matrix{element_type::float32, {width, width}};

inline array noise(std::uint64_t seed) {
  std::vector<float> all(width * width);
  std::ranges::generate(all, std::bind_front(std::normal_distribution{0.F, .3F}, std::mt19937_64{seed}));
  return array{std::move(all)}.reshaped(matrix.shape);
}

/// The operators that compute y = last(x w), and then the gradients of w and x.
struct stage {
  stage(node& home, const char* last, const std::vector<argument>& slots, const char* incoming = "") {
    const operator_registry& ops = device_manager{home}.operators();
    forward = {ops.describe("fc", {{"X", "x"}, {"W", "w"}, {"b", "b"}, {"Y", "z"}}),
               ops.describe(last, slots)};
    backward = derive_backward(ops, forward, {{"x", matrix}, {"t", matrix}, {"w", matrix}, {"b", bias}}, "y",
                               {"w", "x"}, incoming);
    update = {ops.describe("sgd", {{"Gradients", "sum"}, {"Weights", "w"}, {"rate", 0.2}})};
  }
  std::vector<operator_descriptor> forward, backward, update;
};

/// The second stage. It applies a step's update only when the next one comes, so a step can be repeated.
struct replica {
  using interface = actor<takes<Step, Step>, takes<Shrink>>;
  using arguments = Step;

  replica(actor_context& context, const message<Step>& /*first*/) : self{context} {
    self.hold_until(group::form_async(self, siblings(self)).then(self, keep));
    self.hold_until(device_manager{self}.open_async().then(self, [this](const device& opened) {
      card.emplace(opened).write_async("w", noise(1));
      return card->allocate_async("b", bias);
    }));
  }
  replica(replica&&) = delete;  // `keep` points to this one.

  interface::behavior_type make_behavior() {
    return {[this](const message<Step>& next) { return reply_with(self, step(next), other_messages::wait); },
            [this](message<Shrink>&) { return reply_with(self, team->shrink_async().then(self, keep)); }};
  }

  future<message<Step>> step(const message<Step>& next) {
    if (std::exchange(index, next.body.index()) != next.body.index()) {
      card->run_async(ops.update);  // If one of these fails, so does the read that follows.
    }
    card->write_async("x", next.arrays[0]);
    card->write_async("t", next.arrays[1]);
    card->run_async(ops.forward);
    card->run_async(ops.backward);
    return card->read_async("w@GRAD")
        .then(self, [this](const array& own) { return team->allreduce_async(sum = own); })
        .then(self, [this] { return card->write_async("sum", sum); })
        .then(self, [this] { return when_all(card->read_async("y"), card->read_async("x@GRAD")); })
        .then([](const array& losses, const array& slope) { return message<Step>{{}, {losses, slope}}; });
  }

  actor_context& self;
  stage ops{self, "mean_squared_error", {{"X", "z"}, {"Label", "t"}, {"Loss", "y"}}};
  std::optional<device> card;
  std::optional<group> team;
  std::function<void(group)> keep = [this](group formed) { team = std::move(formed); };
  std::int64_t index = 0;
  array sum;
};

/// Learns to give back its input. The first stage runs here, on a micro-batch for each replica.
inline std::vector<float> train(node& home, int steps) {
  const stage ops{home, "tanh", {{"X", "z"}, {"Out", "y"}}, "y@GRAD"};
  const std::array cards{device_manager{home}.open(), device_manager{home}.open()};
  serve_parameters_async(home);
  parameter_client shards{home, {.ranks = {0}, .trainer = 0, .trainers = 1}};
  if (shards.begin_init()) {
    shards.init("w", noise(2), optimizer_options{.rate = 0.2});
    shards.finish_init();
  }
  auto replicas = spawn_group<replica>(home, {1, 2});
  std::vector<float> losses;
  while (std::ssize(losses) < steps) {
    std::vector<message<Step>> requests(replicas.size());
    for (std::size_t i = 0; i < requests.size(); ++i) {
      const array x = noise(3 + (2 * losses.size()) + i);
      cards[i].write("x", x);
      cards[i].write("w", shards.pull({"w"}).front().values);
      cards[i].allocate("b", bias);
      cards[i].run(ops.forward);
      requests[i].body.set_index(std::ssize(losses));
      requests[i].arrays = {cards[i].read("y"), x};
    }
    const auto replies = call_async(home, replicas, requests).get_result();
    if (!replies && replies.failure().code() == errc::lost_peer && replicas.size() > 1) {
      const int lost = home.next_loss().rank;
      replicas.erase(replicas.begin() + (lost - 1));
      home.recovered(lost);
      call(home, replicas, message<Shrink>{});
      continue;
    }
    for (std::size_t i = 0; i < requests.size(); ++i) {
      cards[i].write("y@GRAD", replies.value()[i].arrays[1]);
      cards[i].run(ops.backward);
      shards.push({{"w", cards[i].read("w@GRAD")}});
    }
    losses.push_back(replies.value()[0].arrays[0].values<float>()[0]);
  }
  return losses;
}

}  // namespace pipeline
