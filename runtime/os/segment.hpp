#pragma once

// Memory that a node lends to the other processes of its host, and the one rule for it:
//
//   Lent bytes belong to the borrower until it answers. If the lender stops waiting for that answer, they
//   belong to the borrower for good.
//
// A borrower that is silent may only be frozen, and may read or write at any later time. So a lender that
// times out, loses its link or leaves does not touch those pages again, and does not free them. It *recalls*
// the loan: it goes on at the same address in a copy of its own. The router does that for every call that
// ends unanswered.

#include <troupe/messages/array.hpp>
#include <troupe/runtime/os/shared_memory.hpp>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

namespace troupe {

/// Memory of this process that peers on its host can map. Only its destructor is safe without the loop lock.
class segment {
public:
  /// Whether a forked child gets a copy of its own, as it does of any other memory.
  enum class on_fork : std::uint8_t { copy, ignore };

  segment(std::uint64_t id, std::size_t bytes, on_fork inheritance);

  /// Gives the pages back at once, unless it is a gift, or a borrower has been left with some.
  ~segment();

  segment(const segment&) = delete;
  segment& operator=(const segment&) = delete;

  /// `renew` changes these two.
  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }
  [[nodiscard]] const descriptor& file() const noexcept { return file_; }

  [[nodiscard]] std::span<std::byte> bytes() const noexcept { return memory_.bytes(); }
  [[nodiscard]] bool holds(std::span<const std::byte> part) const noexcept;

  /// The same pages at another address, which a recall leaves alone. It is for a borrower in this process.
  [[nodiscard]] std::shared_ptr<const mapping> second_mapping();

  /// Leaves the pages that `part` touches to whoever has them mapped, and puts a private copy in their place.
  /// Other threads may write to them meanwhile. The segment is then retired: it is not lent until `renew`.
  void recall(std::span<const std::byte> part);
  [[nodiscard]] bool is_retired() const noexcept { return !recalled_.empty(); }

  /// Recalls all of it, into a new file that can be lent. No other thread may write to it meanwhile.
  void renew(std::uint64_t id);

  /// See gifts.hpp.
  void make_gift() noexcept { is_gift_ = true; }
  [[nodiscard]] bool is_gift() const noexcept { return is_gift_; }

  /// Frees the copy that is kept from one fork to the next, so that a loader's workers share one.
  void drop_fork_copy();

private:
  static void before_fork();
  static void in_child();
  void update_fork_copy();

  std::uint64_t id_;
  pid_t maker_ = getpid();
  bool is_gift_ = false;
  descriptor file_;
  mapping memory_;
  std::shared_ptr<const mapping> second_;
  std::vector<bool> recalled_;  // By page. Empty if none is.
  std::atomic<void*> fork_copy_ = nullptr;
};

/// Bytes that a borrower uses in place.
struct segment_loan {
  segment_loan(std::shared_ptr<segment> lender, std::span<const std::byte> part)
      : home{std::move(lender)}, id{home->id()}, bytes{part} {}

  /// Does nothing if the segment has been renewed since.
  void recall() const {
    if (home->id() == id) {
      home->recall(bytes);
    }
  }

  std::shared_ptr<segment> home;
  std::uint64_t id;
  std::span<const std::byte> bytes;
};

/// The segments of one node.
class segment_table {
public:
  /// Zeros that a program may see, in a segment of their own that lives as long as the array.
  [[nodiscard]] array allocate(array_spec spec);

  /// A segment of zeros, which lives as long as the pointer.
  [[nodiscard]] std::shared_ptr<segment> add(std::size_t bytes, segment::on_fork inheritance);

  /// The segment that holds all of `bytes`, unless it is retired, or null.
  [[nodiscard]] std::shared_ptr<segment> find(std::span<const std::byte> bytes) const;
  [[nodiscard]] bool is_retired(std::span<const std::byte> bytes) const;

  /// `segment::renew`, if `bytes` are all of a segment.
  void renew(std::span<const std::byte> bytes);
  void renew_if_retired(std::span<const std::byte> bytes) {
    if (is_retired(bytes)) {
      renew(bytes);
    }
  }

private:
  [[nodiscard]] std::shared_ptr<segment> holder_of(std::span<const std::byte> bytes) const;

  std::map<const std::byte*, std::weak_ptr<segment>> by_start_;
  std::uint64_t last_id_ = 0;
};

}  // namespace troupe
