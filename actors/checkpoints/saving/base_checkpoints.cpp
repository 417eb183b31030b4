#include <troupe/actors/checkpoints/format/stored_tensors.hpp>
#include <troupe/actors/checkpoints/saving/base_checkpoints.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>

namespace troupe {
namespace {

/// Fewer bytes of rows are written whole, which costs little and shares nothing.
constexpr std::int64_t least_row_bytes = std::int64_t{16} << 20;

/// These bound what a checkpoint holds in vain, and the files that a reader has to merge.
constexpr std::int64_t most_bytes_factor = 2;
constexpr std::size_t most_files_factor = 8;

}  // namespace

std::shared_ptr<const base_checkpoints::base> base_checkpoints::for_next_save() const {
  const std::lock_guard guard{mutex_};
  return last_.size() == distance_ ? last_.front() : nullptr;
}

void base_checkpoints::note(checkpoint published, std::span<const proto::Saved> parts) {
  std::vector versions(published.contents.tables.size(), std::numeric_limits<std::int64_t>::max());
  std::int64_t row_bytes = 0;
  for (const proto::Saved& part : parts) {
    row_bytes += part.row_bytes();
    for (const auto& [table, least] : part.least_versions()) {
      versions.at(table) = std::min(versions.at(table), least);
    }
  }
  std::int64_t bytes = 0;
  for (const auto& [name, digest] : published.contents.files) {
    bytes += name == manifest::state_file ? 0 : digest.bytes;
  }
  const bool is_worth_it = row_bytes >= least_row_bytes && bytes < most_bytes_factor * row_bytes &&
                           published.contents.files.size() <= most_files_factor * parts.size();
  const std::string text = is_worth_it ? published.contents.encode() : "";
  const std::uint64_t checksum = checksum_of(std::as_bytes(std::span{text}));
  const std::lock_guard guard{mutex_};
  last_.push_back(is_worth_it
                      ? std::make_shared<const base>(std::move(published), checksum, std::move(versions))
                      : nullptr);
  if (last_.size() > distance_) {
    last_.pop_front();
  }
}

void base_checkpoints::forget() {
  const std::lock_guard guard{mutex_};
  last_.clear();
}

void base_checkpoints::lend_files(disk& files, const base& from, const std::filesystem::path& draft,
                                  manifest& contents) {
  constexpr std::string_view prefix = stored_tensors::earlier_prefix;
  for (const auto& [name, digest] : from.saved.contents.files) {
    if (name != manifest::state_file) {
      const std::string own = name.starts_with(prefix)
                                  ? name
                                  : fmt::format("{}{:012}-{}", prefix, from.saved.contents.step, name);
      files.duplicate(from.saved.folder / name, draft / own);
      contents.files.emplace(own, digest);
    }
  }
}

}  // namespace troupe
