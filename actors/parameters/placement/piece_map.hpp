#pragma once

#include <troupe/actors/parameters/placement/catalog.hpp>
#include <troupe/actors/parameters/tables/row_batch.hpp>

#include <functional>
#include <span>
#include <vector>

namespace troupe {

using span_list = google::protobuf::RepeatedPtrField<proto::Span>;

/// What one span has in common with a run of consecutive pieces.
struct cut {
  int span;
  range elements;  ///< Not empty.
};

/// How a catalog is cut into *pieces*, the units that shards hold and move. The *dense* ones are ranges of
/// the parameters' elements. After them come the *buckets*, each with the rows of all tables whose keys hash
/// to it. It never changes.
class piece_map {
public:
  /// A service with tables has at least this many buckets, and just these if one has `max_rows`.
  static constexpr int least_buckets = 64;

  /// Both suit a service that starts on that many shards.
  [[nodiscard]] static int dense_pieces_for(const catalog& contents, int shards);
  [[nodiscard]] static int buckets_for(const catalog& contents, int shards);

  explicit piece_map(const proto::Service& service);

  [[nodiscard]] const catalog& contents() const noexcept { return contents_; }
  [[nodiscard]] int pieces() const noexcept { return dense_pieces() + buckets_; }
  [[nodiscard]] int dense_pieces() const noexcept { return static_cast<int>(dense_.size()); }
  [[nodiscard]] int buckets() const noexcept { return buckets_; }
  [[nodiscard]] bool is_dense(int piece) const noexcept { return piece < dense_pieces(); }
  [[nodiscard]] int piece_of(std::uint64_t key) const { return dense_pieces() + bucket_of(key, buckets_); }
  [[nodiscard]] int piece_at(std::int64_t element) const {
    return static_cast<int>(
        std::ranges::upper_bound(dense_, element, {},
                                 [](const dense_piece& one) { return one.elements.end; }) -
        dense_.begin());
  }
  /// Whether a key is in one of `pieces`.
  [[nodiscard]] std::function<bool(std::uint64_t)> keys_of(std::span<const int> pieces) const;
  /// The buckets among them, counted from 0.
  [[nodiscard]] std::vector<int> buckets_in(std::span<const int> pieces) const;

  /// These two are for dense pieces. The parameters include those that only touch the piece's ends, so that
  /// an empty one has a piece to count its versions.
  [[nodiscard]] const range& elements(int piece) const { return dense_.at(piece).elements; }
  [[nodiscard]] std::pair<int, int> parameters(int piece) const { return dense_.at(piece).parameters; }

  /// In order. `spans` and `pieces` rise.
  [[nodiscard]] std::vector<cut> cuts(const span_list& spans, std::span<const int> pieces) const;

private:
  struct dense_piece {
    range elements;
    std::pair<int, int> parameters;
  };

  catalog contents_;
  std::vector<dense_piece> dense_;
  int buckets_;
};

}  // namespace troupe
