// What a loop asks of the shards between its pushes: evaluations, rows and sharded weights.

#include <troupe/actors/parameters/shard/tallies.hpp>
#include <troupe/actors/training/loop/training_client.hpp>
#include <troupe/messages/arrays/array_sharing.hpp>

#include <limits>

namespace troupe {
namespace {

/// The metrics of some of an evaluation's slices.
message<proto::Tally> measure(std::int64_t samples, std::int64_t batch, const share& slices,
                              const metrics_function& metrics) {
  std::vector<double> table;
  std::int64_t width = 0;
  for (std::int64_t index = slices.first; index < slices.first + slices.count; ++index) {
    const std::vector<double> row = metrics(index * batch, std::min(batch, samples - (index * batch)));
    if (index > slices.first && std::ssize(row) != width) {
      refuse("one slice gave {} metrics, and another {}", width, row.size());
    }
    width = std::ssize(row);
    table.insert(table.end(), row.begin(), row.end());
  }
  message<proto::Tally> tally{{}, {array{std::move(table)}.reshaped({slices.count, width})}};
  tally.body.set_samples(samples);
  tally.body.set_batch(batch);
  return tally;
}

}  // namespace

std::vector<double> training::evaluate(std::int64_t samples, std::int64_t batch,
                                       const metrics_function& metrics) {
  detail::check_may_block().value();
  result<std::vector<double>> sums = start_evaluation(samples, batch, metrics).get_result();
  const bool again = !sums && client_->alone;
  return again ? start_evaluation(samples, batch, metrics).get() : std::move(sums).value();
}

future<std::vector<double>> training::evaluate_async(std::int64_t samples, std::int64_t batch,
                                                     const metrics_function& metrics) {
  return future_from([&] { return start_evaluation(samples, batch, metrics); });
}

future<std::vector<double>> training::start_evaluation(std::int64_t samples, std::int64_t batch,
                                                       const metrics_function& metrics) {
  client_->check_idle();
  if (samples < 0 || batch < 1) {
    refuse("cannot evaluate {} samples in slices of {}", samples, batch);
  }
  const std::int64_t slices = samples == 0 ? 0 : ((samples - 1) / batch) + 1;
  const bool was_alone = client_->alone || client_->state.is_repeating();
  message<proto::Tally> tally = measure(
      samples, batch, was_alone ? share{slices, 1, 0} : share{slices, trainers(), trainer()}, metrics);
  if (was_alone) {
    const proto::Tallied tallied = sum_columns({{0, tally}}).value();
    std::vector<double> sums(tallied.sums().begin(), tallied.sums().end());
    if (interrupted()) {
      std::ranges::fill(sums, std::numeric_limits<double>::quiet_NaN());
    }
    return ready_future<std::vector<double>>(std::move(sums));
  }
  return client::ask(client_, std::move(tally), [](client& self, const message<proto::Tallied>& tallied) {
    self.alone = tallied.body.interrupted();
    if (self.alone) {
      fail(errc::lost_peer, "a member was lost during the evaluation; call it again");
    }
    return std::vector<double>(tallied.body.sums().begin(), tallied.body.sums().end());
  });
}

future<array> training::rows_async(const std::string& table, key_span keys) {
  return rows_async({{table, keys}}).then_result([](const result<std::vector<array>>& all) {
    return all.value().front();
  });
}

future<std::vector<array>> training::rows_async(const std::vector<row_request>& requests) {
  return future_from([&] {
    const catalog& layout = client_->state.given().layout;
    exchange request = pull_of_rows(layout, requests);
    std::vector<array_spec> specs = request.specs_of_rows(layout);
    return client::read(client_, std::move(request), std::move(specs));
  });
}

future<array> training::keys_async(const std::string& table) {
  return future_from([&] {
    return client::read(client_, pull_of_keys(client_->state.given().layout, table),
                        {{element_type::uint64, {0}}})
        .then_result([](const result<std::vector<array>>& all) { return all.value().front(); });
  });
}

future<std::vector<array>> training::pull_async(const std::vector<std::string>& parameters) {
  return future_from([&] {
    const catalog& layout = client_->state.given().layout;
    if (!layout.wire().shards_weights()) {
      refuse("only a run with the option 'shard_weights' pulls its weights");
    }
    if (client_->now == client::phase::failed || parameters.empty()) {
      client_->check_idle();
      return ready_future<std::vector<array>>(std::vector<array>{});
    }
    std::vector<int> wanted;
    std::ranges::transform(parameters, std::back_inserter(wanted),
                           [&](const std::string& name) { return layout.parameter_named(name); });
    std::vector<int> rising = wanted;
    std::ranges::sort(rising);
    const weight_spans room = weight_spans::of(layout, rising, client_->take_room_for_weights);
    message<proto::PullWeights> request;
    request.body.mutable_spans()->Add(room.spans.begin(), room.spans.end());
    std::ranges::transform(room.arrays, std::back_inserter(request.arrays), array_sharing::lend);
    return call_async(*client_->home, client_->trainer, std::move(request), no_time_limit)
        .then([self = client_, room, wanted](const message<proto::WeightsPulled>& pulled) {
          const training_state::setup& given = self->state.given();
          if (pulled.body.interrupted()) {
            self->alone = true;
            self->state.interrupt();
            given.carrier.zero(room.memory.writable());
          }
          std::vector<array> weights;
          std::ranges::transform(wanted, std::back_inserter(weights),
                                 [&](int parameter) { return room.part(given.layout, parameter); });
          return weights;
        });
  });
}

}  // namespace troupe
