#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace troupe {

/// Files as a node sees them: the real ones, or a simulation's. The calls block, so an actor offloads them.
/// Each throws `troupe::error`, with the path in its text.
class disk {
public:
  using sink = std::function<void(std::span<const std::byte>)>;

  virtual ~disk() = default;

  /// A name for the same place that no change of the working directory affects.
  [[nodiscard]] virtual std::filesystem::path resolve(const std::filesystem::path& file) { return file; }

  [[nodiscard]] virtual bool exists(const std::filesystem::path& file) = 0;
  [[nodiscard]] virtual std::int64_t size(const std::filesystem::path& file) = 0;

  /// Fills all of `target` from `offset` on.
  virtual void read(const std::filesystem::path& file, std::int64_t offset, std::span<std::byte> target) = 0;

  /// Replaces the file's contents, making its folder if need be. A crash may tear the file until `sync`.
  virtual void write(const std::filesystem::path& file, std::span<const std::byte> contents) = 0;

  /// Adds to the end of a file that exists.
  virtual void append(const std::filesystem::path& file, std::span<const std::byte> contents) = 0;

  /// Makes a file's contents, or a folder's names, and its own name survive a crash.
  virtual void sync(const std::filesystem::path& file) = 0;

  /// Writes the pieces that `produce` gives, and syncs them. Unlike a later `sync`, it misses no error that
  /// the system reports only to the descriptor that wrote.
  virtual void write_synced(const std::filesystem::path& file,
                            const std::function<void(const sink&)>& produce) {
    bool started = false;
    produce([&](std::span<const std::byte> piece) {
      std::exchange(started, true) ? append(file, piece) : write(file, piece);
    });
    sync(file);
  }

  /// Makes a file, whole or not at all, unless that name is taken. Of several who try, one gets true, on
  /// NFS too. It is not synced.
  [[nodiscard]] virtual bool create(const std::filesystem::path& file,
                                    std::span<const std::byte> contents) = 0;

  /// Gives a file that will not change again a second name, which is free. Where there are no hard links it
  /// makes a copy.
  virtual void duplicate(const std::filesystem::path& from, const std::filesystem::path& to) {
    write_synced(to, [&, bytes = size(from)](const sink& put) {
      std::vector<std::byte> piece;
      for (std::int64_t offset = 0; offset < bytes; offset += std::ssize(piece)) {
        piece.resize(static_cast<std::size_t>(std::min(bytes - offset, std::int64_t{4} << 20)));
        read(from, offset, piece);
        put(piece);
      }
    });
  }

  /// Replaces the file `to` at a stroke. It also moves a folder, to a name that is free.
  virtual void rename(const std::filesystem::path& from, const std::filesystem::path& to) = 0;

  /// Removes a file, or a folder with all that it holds. Does nothing if there is none.
  virtual void remove(const std::filesystem::path& file) = 0;

  /// The names in a folder, in order. Empty if there is no such folder.
  [[nodiscard]] virtual std::vector<std::string> list(const std::filesystem::path& folder) = 0;

  /// Locks a file, which it makes if need be, until the result is dropped or the process ends. Null if
  /// someone holds the lock.
  [[nodiscard]] virtual std::shared_ptr<void> lock(const std::filesystem::path& file) = 0;

  /// Runs jobs that only read files, several at once where that is faster. Throws the first one's error.
  virtual void read_at_once(std::span<const std::function<void()>> jobs) {
    std::ranges::for_each(jobs, [](const auto& job) { job(); });
  }

  [[nodiscard]] std::vector<std::byte> read_all(const std::filesystem::path& file) {
    std::vector<std::byte> contents(static_cast<std::size_t>(size(file)));
    read(file, 0, contents);
    return contents;
  }
};

}  // namespace troupe
