#include <troupe/actors/parameters/shard/tallies.hpp>
#include <troupe/kernels/arithmetic/sum_tree.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {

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

void tally_sheet::add(const message<proto::Tally>& tally, const deferred<proto::Tallied>& call) {
  tallies_.emplace(tally.body.trainer(), tally);
  calls_.push_back(call);
  // Its last push may have been of the generation before, while another trainer had to make that again.
  note_push(tally.body.trainer(), 2 * tally.body.steps());
}

result<void> tally_sheet::check_in_step() const {
  for (const auto& [evaluating, content] : tallies_) {
    for (const auto& [other, number] : pushes_) {
      if (number > pushes_.at(evaluating)) {
        return make_error(errc::invalid_argument,
                          "trainer {} evaluates while trainer {} takes a step; all must evaluate between the "
                          "same two steps",
                          evaluating, other);
      }
    }
  }
  return {};
}

void tally_sheet::answer_if_complete(int trainers) {
  if (std::cmp_equal(tallies_.size(), trainers)) {
    const result<proto::Tallied> sums = sum_columns(std::exchange(tallies_, {}));
    for (const auto& waiting : std::exchange(calls_, {})) {
      sums ? waiting.reply({sums.value()}) : waiting.fail(sums.failure());
    }
  }
}

void tally_sheet::dismiss(const error& cause) {
  tallies_.clear();
  pushes_.clear();
  for (const auto& waiting : std::exchange(calls_, {})) {
    waiting.fail(cause);
  }
}

}  // namespace troupe
