#pragma once

#include <troupe/actors/checkpoints/format/manifest.hpp>
#include <troupe/actors/checkpoints/format/stored_tensors.hpp>

#include <optional>

namespace troupe {

/// The named weights in one checkpoint or in a safetensors file, for an export or a warm start. Those of a
/// checkpoint are its parameters, unless its user's state lists a model (docs/checkpoints.md). Its functions
/// block.
class stored_model {
public:
  struct weight {
    array_spec spec;
    std::string code;       ///< The type's name in a safetensors file.
    std::string source;     ///< The parameter or the tensor that has the values.
    bool is_sharded;        ///< Whether that is a parameter.
    std::int64_t version;   ///< These two are for parameters and tables.
    std::string optimizer;  ///< Its type.
    std::uint64_t
        seed;  ///< These two are for tables. A file that does not give them has zeros for unseen keys.
    float bound;
  };

  /// `place` is a file, or a checkpoint that has been verified.
  stored_model(disk& files, const std::filesystem::path& place);

  [[nodiscard]] const std::map<std::string, weight>& weights() const noexcept { return weights_; }
  /// A table's spec is that of the matrix of its stored rows.
  [[nodiscard]] const std::map<std::string, weight>& tables() const noexcept { return tables_; }

  /// Fills a contiguous array from element `first` on, and converts between floats. Only a parameter has
  /// other slots than "Weights".
  void read(const std::string& slot, const weight& entry, std::int64_t first, const array& target) const;
  [[nodiscard]] stored_rows rows_of(const row_names& names) const;
  /// What an export has to say of the tables.
  [[nodiscard]] tensor_metadata metadata() const;
  /// 0 for a file.
  [[nodiscard]] std::int64_t step() const noexcept { return step_; }
  /// Empty for a file.
  [[nodiscard]] array user_state() const;

private:
  void list_file();
  void list_checkpoint(const manifest& contents);
  void list_inner_model();

  std::int64_t step_ = 0;
  std::optional<stored_tensors> shards_;
  std::optional<tensor_file> state_;
  std::optional<tensor_file> plain_;  // The file, or the user's state if that is one.
  std::map<std::string, weight> weights_;
  std::map<std::string, weight> tables_;
};

}  // namespace troupe
