#include <troupe/actors/checkpoints/format/stored_rows.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <cstring>
#include <queue>

namespace troupe {
namespace {

constexpr std::int64_t chunk_bytes = std::int64_t{256} << 10;

/// Reads the rows of one tensor, a chunk at a time.
class row_cursor {
public:
  row_cursor(const tensor_file& file, std::string name) : file_{&file}, name_{std::move(name)} {
    const array_spec& spec = file.spec(name_);
    rows_ = spec.shape.at(0);
    width_ = rows_ == 0 ? 0 : spec.size() / rows_;
    row_bytes_ = width_ * size_of(spec.type);
  }

  [[nodiscard]] std::int64_t rows() const noexcept { return rows_; }

  /// Rows are asked for in rising order. Valid until the next call.
  [[nodiscard]] std::span<const std::byte> at(std::int64_t row) {
    if (row >= end_) {
      if (row >= rows_ || row_bytes_ == 0) {
        refuse("tensor '{}' lacks row {}", name_, row);
      }
      first_ = row;
      end_ = std::min(rows_, row + std::max<std::int64_t>(chunk_bytes / row_bytes_, 1));
      chunk_ = array::allocate({file_->spec(name_).type, {(end_ - first_) * width_}});
      file_->read(name_, first_ * width_, chunk_.writable());
    }
    return chunk_.bytes().subspan((row - first_) * row_bytes_, row_bytes_);
  }

private:
  const tensor_file* file_;
  std::string name_;
  std::int64_t rows_;
  std::int64_t width_;
  std::int64_t row_bytes_;
  std::int64_t first_ = 0;
  std::int64_t end_ = 0;
  array chunk_;
};

/// One list of keys in the merge.
struct key_list {
  row_cursor keys;
  std::vector<row_cursor> parts;
  bool has_rows;
  bool counts;  // Its keys are in the table.
  std::int64_t next = 0;

  [[nodiscard]] std::uint64_t key() {
    const std::span bytes = keys.at(next);
    if (bytes.size() != sizeof(std::uint64_t)) {
      refuse("a table's keys must have 64 bits");
    }
    std::uint64_t found = 0;
    std::memcpy(&found, bytes.data(), sizeof found);
    return found;
  }
};

/// Those that count and have no rows come first.
std::vector<key_list> open_lists(std::span<const stored_rows::source> sources,
                                 const std::vector<std::string>& parts) {
  std::vector<key_list> lists;
  for (const auto& [file, name, is_earlier] : sources) {
    if (!is_earlier && file->has(name(row_names::unchanged))) {
      lists.push_back({{*file, name(row_names::unchanged)}, {}, false, true});
    }
  }
  for (const auto& [file, name, is_earlier] : sources) {
    lists.push_back({{*file, name(row_names::keys)}, {}, true, !is_earlier});
    for (const std::string& part : parts) {
      lists.back().parts.emplace_back(*file, name(part));
    }
  }
  return lists;
}

}  // namespace

stored_rows::stored_rows(std::vector<source> sources) : sources_{std::move(sources)} {
  std::erase_if(sources_, [](const source& one) { return !one.file->has(one.name(row_names::keys)); });
}

bool stored_rows::is_signed() const {
  return std::ranges::any_of(sources_, [](const source& one) {
    return one.file->spec(one.name(row_names::keys)).type == element_type::int64;
  });
}

bool stored_rows::has(const std::string& part) const {
  return std::ranges::all_of(sources_, [&](const source& one) { return one.file->has(one.name(part)); });
}

void stored_rows::for_each(const std::vector<std::string>& parts,
                           const std::function<void(std::uint64_t, const reader&)>& visit) const {
  std::vector<key_list> lists = open_lists(sources_, parts);
  using head = std::pair<std::uint64_t, std::size_t>;
  std::priority_queue<head, std::vector<head>, std::greater<>> heads;
  const auto queue = [&](std::size_t number) {
    if (lists[number].next < lists[number].keys.rows()) {
      heads.emplace(lists[number].key(), number);
    }
  };
  for (std::size_t number = 0; number < lists.size(); ++number) {
    queue(number);
  }
  key_list* list = nullptr;
  const reader read = [&](std::size_t part) { return list->parts[part].at(list->next); };
  std::uint64_t unchanged = 0;
  bool needs_row = false;  // For that key.
  while (!heads.empty() && (!needs_row || heads.top().first == unchanged)) {
    const auto [key, number] = heads.top();
    heads.pop();
    list = &lists[number];
    if (list->has_rows && (list->counts || needs_row)) {
      visit(key, read);
    }
    needs_row = !list->has_rows;
    unchanged = key;
    ++list->next;
    queue(number);
  }
  if (needs_row) {
    fail(errc::not_found, "the checkpoint lacks the row of key {}", unchanged);
  }
}

}  // namespace troupe
