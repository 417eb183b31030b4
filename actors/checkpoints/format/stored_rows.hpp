#pragma once

#include <troupe/actors/checkpoints/format/safetensors.hpp>

#include <functional>
#include <string>
#include <vector>

namespace troupe {

/// The names of the tensors that hold a table's rows in a shard's file, or its candidates.
struct row_names {
  static constexpr const char* keys = "keys";
  static constexpr const char* stamps = "stamps";
  static constexpr const char* unchanged = "unchanged";  ///< Keys whose rows are in an earlier file.
  static constexpr const char* counts = "counts";        ///< The candidates' one slot.

  std::string table;
  bool of_candidates = false;

  /// `part` is one of the above, or a slot.
  [[nodiscard]] std::string operator()(const std::string& part) const {
    return part + (of_candidates ? "/candidates/" : "/rows/") + table;
  }
};

/// Goes through the rows of one table in any number of files, and holds only a little of each in memory. It
/// merges the keys, so they rise if those of each file do. Its functions block.
class stored_rows {
public:
  struct source {
    const tensor_file* file;
    std::function<std::string(const std::string& part)> name;
    /// Its rows count only if a file that is not earlier lists them as unchanged.
    bool is_earlier = false;
  };

  /// Where several have a key, the first counts. Files that lack the table are left out.
  explicit stored_rows(std::vector<source> sources);

  [[nodiscard]] bool is_signed() const;
  [[nodiscard]] bool has(const std::string& part) const;

  /// Gives the bytes that a row has in `parts[number]`. They are valid until the next row.
  using reader = std::function<std::span<const std::byte>(std::size_t number)>;
  void for_each(const std::vector<std::string>& parts,
                const std::function<void(std::uint64_t key, const reader& read)>& visit) const;

private:
  std::vector<source> sources_;
};

}  // namespace troupe
