#include <troupe/actors/devices/device_actor.hpp>
#include <troupe/actors/devices/device_manager.hpp>
#include <troupe/actors/parameters/optimizer_step.hpp>
#include <troupe/actors/parameters/shard.hpp>
#include <troupe/actors/parameters/step_barrier.hpp>
#include <troupe/kernels/sum_tree.hpp>
#include <troupe/messages/array_sharing.hpp>
#include <troupe/runtime/messaging/addresses.hpp>

#include <map>

namespace troupe {
namespace {

/// Sums each column over the rows of all `tallies` in order.
result<proto::Tallied> sum_columns(const std::map<int, message<proto::Tally>>& tallies) {
  const proto::Tally& model = tallies.begin()->second.body;
  std::vector<std::vector<double>> columns;
  bool first = true;
  for (const auto& [trainer, tally] : tallies) {
    if (tally.body.samples() != model.samples() || tally.body.batch() != model.batch()) {
      return make_error(
          errc::invalid_argument,
          "trainer {} evaluates {} samples in slices of {}, and trainer {} evaluates {} in slices of {}",
          model.trainer(), model.samples(), model.batch(), trainer, tally.body.samples(), tally.body.batch());
    }
    const array& table = tally.arrays.at(0);
    if (table.shape().at(0) == 0) {
      continue;
    }
    const auto width = static_cast<std::size_t>(table.shape().at(1));
    if (!std::exchange(first, false) && width != columns.size()) {
      return make_error(errc::invalid_argument, "one trainer gave {} metrics, and another {}", columns.size(),
                        width);
    }
    columns.resize(width);
    const std::span values = table.values<double>();
    for (std::size_t i = 0; i < values.size(); ++i) {
      columns[i % width].push_back(values[i]);
    }
  }
  proto::Tallied tallied;
  for (const std::vector<double>& column : columns) {
    tallied.add_sums(sum_tree{column.size()}.sum(column));
  }
  return tallied;
}

class shard_state {
public:
  using interface = shard_actor;
  static constexpr const char* name = "shard";

  explicit shard_state(actor_context& self) : self_{self} {}

  interface::behavior_type make_behavior() {
    return {
        [this](const message<proto::WatchTrainers>& request) { watch(request.body); },
        [this](message<proto::ConfigureShard>& request) { configure(request.body, request.arrays.at(0)); },
        [this](const message<proto::Attach>&) {
          attaching_.emplace_back(self_);
          answer_attachments();
          return later<proto::Weights>;
        },
        [this](message<proto::Push>& push) { return take_push(std::move(push)); },
        [this](const message<proto::Tally>& tally) {
          take_tally(tally);
          return later<proto::Tallied>;
        }};
  }

private:
  void watch(const proto::WatchTrainers& watched) {
    for (const proto::ActorAddress& trainer : watched.trainers()) {
      ended(self_, handle_at<actor<takes<proto::StartTraining>>>(self_, from_proto(trainer), "trainer"))
          .then(self_, [this] { self_.quit(); }, [this](const error& cause) { self_.quit(cause); });
    }
  }

  void configure(const proto::ConfigureShard& config, const array& weights) {
    const device_manager devices{self_.node()};
    optimizer_ = devices.operators().at(config.optimizer().type()).schema;
    for (const proto::Attribute& setting : config.optimizer().settings()) {
      settings_.push_back({setting.name(), value_of(setting)});
    }
    trainers_ = config.trainers();
    spec_ = weights.spec();
    barrier_.emplace(config.trainers(), weights.size());
    devices.open_async(config.device(), {optimizer_.type()}).then(self_, [this, weights](device opened) {
      std::vector<future<void>> made;
      for (const std::string& variable : optimizer_variables(optimizer_)) {
        made.push_back(variable == "Weights" ? opened.write_async(variable, weights)
                                             : opened.allocate_async(variable, spec_));
      }
      when_all(std::move(made)).then(self_, [this, opened = std::move(opened), weights] {
        device_ = opened;
        first_weights_ = weights;
        answer_attachments();
      });
    });
  }

  void answer_attachments() {
    if (device_ && attaching_.size() == trainers_) {
      const message<proto::Weights> weights{{}, {std::exchange(first_weights_, {})}};
      for (const auto& call : std::exchange(attaching_, {})) {
        call.reply(weights);
      }
    }
  }

  answer<proto::Applied> take_push(message<proto::Push> push) {
    if (!barrier_ || !device_) {
      return reject({errc::invalid_state, "the shard is not configured"});
    }
    const int trainer = push.body.trainer();
    result<std::optional<step_decision>> decided = barrier_->add(std::move(push));
    if (!decided) {
      return reject(decided.failure());
    }
    pushing_.emplace(trainer, self_);
    check_in_step();
    if (std::optional<step_decision>& decision = decided.value()) {
      if (decision->objection) {
        fail_all(pushing_, *decision->objection);
      } else if (decision->weight == 0) {
        answer_pushes(*decision, std::nullopt);
      } else {
        apply(std::move(*decision), device_session::of(*device_));
      }
    }
    return later<proto::Applied>;
  }

  /// One pass of the device sums the gradients, updates the weights, and writes them to every trainer that
  /// shares memory with this shard, and to one more array for those that do not.
  void apply(step_decision decision, const device_session& session) {
    message<proto::DeviceWork> work;
    const auto bind = [&](const array& memory) {
      work.body.add_bind()->set_name(std::to_string(work.arrays.size()));
      work.arrays.push_back(array_sharing::lend(memory));
      return work.body.bind().rbegin()->name();
    };
    optimizer_step step{.gradients = {},
                        .positions = decision.positions,
                        .rate = decision.rate,
                        .divisor = decision.weight,
                        .number = ++updates_};
    std::ranges::transform(std::exchange(decision.gradients, {}), std::back_inserter(step.gradients), bind);
    std::optional<array> copy;
    for (const std::optional<array>& target : decision.targets) {
      if (target || !copy) {
        step.copies.push_back(bind(target ? *target : copy.emplace(array::allocate(spec_))));
      }
    }
    *work.body.add_operators() = step.describe(optimizer_, settings_);
    session.submit(std::move(work), detail::patience::unlimited)
        .then(self_,
              [this, decision = std::move(decision), copy](const auto&) { answer_pushes(decision, copy); });
  }

  void answer_pushes(const step_decision& decision, const std::optional<array>& copy) {
    for (const auto& [trainer, call] : std::exchange(pushing_, {})) {
      message<proto::Applied> applied;
      applied.body.set_loss(decision.loss);
      applied.body.set_weight(decision.weight);
      if (copy && !decision.targets[trainer]) {
        applied.arrays.push_back(*copy);
      }
      call.reply(std::move(applied));
    }
  }

  void take_tally(const message<proto::Tally>& tally) {
    tallying_.emplace(tally.body.trainer(), self_);
    tallies_.emplace(tally.body.trainer(), tally);
    check_in_step();
    if (tallies_.size() < trainers_) {
      return;
    }
    const result<proto::Tallied> tallied = sum_columns(std::exchange(tallies_, {}));
    if (!tallied) {
      fail_all(tallying_, tallied.failure());
    }
    for (const auto& [number, call] : std::exchange(tallying_, {})) {
      call.reply({tallied.value()});
    }
  }

  void check_in_step() const {
    if (!pushing_.empty() && !tallying_.empty()) {
      refuse(
          "trainer {} evaluates while trainer {} takes a step; all must evaluate between the same two steps",
          tallying_.begin()->first, pushing_.begin()->first);
    }
  }

  template <class Reply>
  static void fail_all(std::map<int, deferred<Reply>>& calls, const error& failure) {
    for (const auto& [trainer, call] : std::exchange(calls, {})) {
      call.fail(failure);
    }
  }

  actor_context& self_;
  operator_schema optimizer_;
  std::vector<argument> settings_;
  std::size_t trainers_ = 0;
  array_spec spec_;
  std::optional<device> device_;  // Set when the variables are on it.
  array first_weights_;
  std::optional<step_barrier> barrier_;
  std::int64_t updates_ = 0;

  std::vector<deferred<proto::Weights>> attaching_;
  std::map<int, deferred<proto::Applied>> pushing_;
  std::map<int, deferred<proto::Tallied>> tallying_;
  std::map<int, message<proto::Tally>> tallies_;
};

}  // namespace

shard_actor spawn_shard(node& home) {
  return spawn<shard_state>(home);
}

}  // namespace troupe
