#include <troupe/actors/parameters/placement/piece_map.hpp>

namespace troupe {
namespace {

constexpr std::int64_t most_piece_bytes = std::int64_t{4} << 20;

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t unit) {
  return (count + unit - 1) / unit;
}

}  // namespace

int piece_map::dense_pieces_for(const catalog& contents, int shards) {
  const std::int64_t even = divide_up(divide_up(contents.size_bytes(), most_piece_bytes), shards) * shards;
  const std::int64_t blocks = divide_up(contents.all_elements().size(), catalog::block_size);
  return static_cast<int>(std::max<std::int64_t>(std::min(even, blocks), 1));
}

int piece_map::buckets_for(const catalog& contents, int shards) {
  const auto& tables = contents.wire().tables();
  if (std::ranges::any_of(tables, [](const auto& table) { return table.max_rows() > 0; })) {
    return least_buckets;
  }
  return tables.empty() ? 0 : static_cast<int>(divide_up(least_buckets, shards) * shards);
}

piece_map::piece_map(const proto::Service& service)
    : contents_{service.catalog()}, buckets_{service.placement_size() - service.dense_pieces()} {
  int first = 0;
  int end = 0;
  for (const range& part : contents_.split(service.dense_pieces())) {
    while (first < contents_.parameters() && contents_.elements(first, first + 1).end < part.first) {
      ++first;
    }
    while (end < contents_.parameters() && contents_.elements(end).first <= part.end) {
      ++end;
    }
    dense_.push_back({part, {first, end}});
  }
}

std::vector<int> piece_map::buckets_in(std::span<const int> pieces) const {
  std::vector<int> found;
  for (const int piece : pieces) {
    if (!is_dense(piece)) {
      found.push_back(piece - dense_pieces());
    }
  }
  return found;
}

std::function<bool(std::uint64_t)> piece_map::keys_of(std::span<const int> pieces) const {
  std::vector<bool> is_listed(buckets_);
  std::ranges::for_each(buckets_in(pieces), [&](int bucket) { is_listed[bucket] = true; });
  return [is_listed = std::move(is_listed), buckets = buckets_](std::uint64_t key) -> bool {
    return is_listed[bucket_of(key, buckets)];
  };
}

std::vector<cut> piece_map::cuts(const span_list& spans, std::span<const int> pieces) const {
  std::vector<cut> made;
  int first_span = 0;
  for (const int piece : pieces) {
    const range& held = elements(piece);
    while (first_span < spans.size() && contents_.elements(spans[first_span]).end <= held.first) {
      ++first_span;
    }
    for (int span = first_span; span < spans.size() && contents_.elements(spans[span]).first < held.end;
         ++span) {
      const range common = contents_.elements(spans[span]).within(held);
      if (!made.empty() && made.back().span == span && made.back().elements.end == common.first) {
        made.back().elements.end = common.end;
      } else if (common.size() > 0) {
        made.push_back({span, common});
      }
    }
  }
  return made;
}

}  // namespace troupe
