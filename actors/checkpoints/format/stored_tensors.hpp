#pragma once

#include <troupe/actors/checkpoints/format/stored_rows.hpp>

#include <map>
#include <string>
#include <vector>

namespace troupe {

/// Reads parameters and rows from the files of a checkpoint's shards, however many wrote them.
class stored_tensors {
public:
  /// How the names of an earlier checkpoint's files start. The later it was, the later they sort.
  static constexpr std::string_view earlier_prefix = "earlier-";

  /// The name of a tensor in those files.
  [[nodiscard]] static std::string piece_name(const std::string& slot, std::int64_t first,
                                              const std::string& parameter);

  stored_tensors(disk& files, std::vector<std::string> paths);

  [[nodiscard]] stored_rows rows_of(const row_names& names) const;

  /// Fills `target` with one slot of a parameter, from element `first` on. Throws if an element is missing.
  void read(const std::string& slot, const std::string& parameter, std::int64_t first,
            const array& target) const;

private:
  std::vector<tensor_file> files_;  // Its own, and then earlier ones from the newest on.
  std::size_t own_files_ = 0;
  std::map<std::string, std::map<std::int64_t, std::size_t>>
      pieces_;  // By parameter and first element: the file.
};

}  // namespace troupe
