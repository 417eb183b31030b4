#include <troupe/actors/checkpoints/format/shard_file.hpp>
#include <troupe/actors/parameters/shard/first_pieces.hpp>

namespace troupe {
namespace {

using first_weights_source = actor<takes<proto::Fetch, proto::Fetched>>;

constexpr int least_pieces_in_fetch = 4;

/// The trainer may have to make a whole parameter for any part of it, so one fetch has all pieces that start
/// in the same. The last comes first.
std::vector<proto::Fetch> plan_fetches(const proto::Resume& order) {
  const piece_map pieces{order.service()};
  std::vector<proto::Fetch> fetches;
  int last_parameter = -1;
  for (const int piece : shard_engine::pieces_at(order.service(), order.shard(), false)) {
    if (!pieces.is_dense(piece)) {
      break;
    }
    const range& elements = pieces.elements(piece);
    const int parameter = pieces.contents().parameter_at(elements.first);
    if (std::exchange(last_parameter, parameter) != parameter &&
        (fetches.empty() || fetches.back().parts_size() >= least_pieces_in_fetch)) {
      fetches.emplace_back();
    }
    proto::Elements& part = *fetches.back().add_parts();
    part.set_first(elements.first);
    part.set_end(elements.end);
  }
  std::ranges::reverse(fetches);
  return fetches;
}

future<std::vector<array>> fetch_in_turn(actor_context& self, const first_weights_source& source,
                                         std::vector<proto::Fetch> left, std::vector<array> fetched) {
  if (left.empty()) {
    return ready_future<std::vector<array>>(std::move(fetched));
  }
  message<proto::Fetch> request{std::move(left.back())};
  left.pop_back();
  return call_async(self, source, std::move(request), no_time_limit)
      .then(self, [&self, source, left = std::move(left),
                   fetched = std::move(fetched)](const message<proto::Fetched>& more) mutable {
        fetched.insert(fetched.end(), more.arrays.begin(), more.arrays.end());
        return fetch_in_turn(self, source, std::move(left), std::move(fetched));
      });
}

}  // namespace

future<std::shared_ptr<shard_engine>> start_from_trainer(actor_context& self, const proto::Resume& order) {
  return fetch_in_turn(self, handle_at<first_weights_source>(self, order.first_weights()),
                       plan_fetches(order), {})
      .then(self, [&self, order](std::vector<array> weights) {
        const auto load = [order, weights = std::move(weights), &files = self.node().disk()](
                              const shard_layout& layout, shard_values<row_store>& values) {
          for (std::size_t i = 0; i < weights.size(); ++i) {
            piece_values& piece = values.pieces[i];
            for (const shard_layout::segment& home : layout.segments_of(piece.piece)) {
              piece.segments.push_back({home.elements.of(weights[i], layout.elements(piece.piece))});
            }
          }
          if (order.has_warm_start() && !values.pieces.empty()) {
            warm_up_shard(files, layout, order.warm_start(),
                          shard_engine::pieces_at(order.service(), order.shard(), true), values);
          }
        };
        return shard_engine::start(self, order, load);
      });
}

}  // namespace troupe
