#pragma once

#include <troupe/actors/checkpoints/format/safetensors.hpp>

#include <map>
#include <string>
#include <vector>

namespace troupe {

/// Reads parameters and rows from the files of a checkpoint's shards, however many wrote them.
class stored_tensors {
public:
  /// Where one file has some of a table's rows.
  struct row_source {
    const tensor_file* file;
    std::string keys;
    std::function<std::string(const std::string& slot)> rows;
  };

  /// The names of the tensors in those files.
  [[nodiscard]] static std::string piece_name(const std::string& slot, std::int64_t first,
                                              const std::string& parameter);
  [[nodiscard]] static std::string rows_name(const std::string& slot, const std::string& table);
  [[nodiscard]] static std::string keys_name(const std::string& table) { return "keys/rows/" + table; }

  stored_tensors(disk& files, const std::vector<std::string>& paths);

  [[nodiscard]] std::vector<row_source> rows_of(const std::string& table) const;

  /// Fills `target` with one slot of a parameter, from element `first` on. Throws if an element is missing.
  void read(const std::string& slot, const std::string& parameter, std::int64_t first,
            const array& target) const;

private:
  std::vector<tensor_file> files_;
  std::map<std::string, std::map<std::int64_t, std::size_t>>
      pieces_;  // By parameter and first element: the file.
};

}  // namespace troupe
