#pragma once

// The safetensors format: the length of a JSON header as 8 bytes, the header, and the tensors' bytes. Nothing
// here holds more than a few megabytes of a file at once.

#include <troupe/messages/array.hpp>
#include <troupe/runtime/disk.hpp>

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace troupe {

using byte_sink = std::function<void(std::span<const std::byte>)>;

struct tensor_source {
  std::string name;
  array_spec spec;
  std::function<void(const byte_sink&)> produce;  ///< Gives all its bytes, in pieces of any size.
  std::string code;                               ///< The type's name in the file, if not the spec's.
};

/// Such as "F32".
[[nodiscard]] std::string_view type_code(element_type type);

[[nodiscard]] tensor_source tensor_of(std::string name, const array& values);

using tensor_metadata = std::map<std::string, std::string>;

/// Gives `sink` a whole file, in large pieces. Wider types come first, so that every tensor is aligned.
/// It drops each `produce` when that has been called.
void encode_tensors(std::vector<tensor_source> tensors, const byte_sink& sink,
                    const tensor_metadata& metadata = {});

struct file_digest {
  std::int64_t bytes = 0;
  std::uint64_t checksum = 0;  ///< XXH3, 64 bits.
};

[[nodiscard]] std::uint64_t checksum_of(std::span<const std::byte> bytes);
[[nodiscard]] file_digest digest_of(disk& files, const std::filesystem::path& file);

/// Writes and syncs a file.
file_digest save_tensors(disk& files, const std::filesystem::path& file, std::vector<tensor_source> tensors,
                         const tensor_metadata& metadata = {});

class tensor_file {
public:
  /// Reads the header. Throws if it is malformed.
  tensor_file(disk& files, const std::filesystem::path& file)
      : tensor_file{files, file, 0, files.size(file)} {}

  /// The file that a tensor's bytes are, if their header starts with `mark`.
  [[nodiscard]] std::optional<tensor_file> inner(const std::string& name, std::string_view mark) const;

  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool has(const std::string& name) const { return entries_.contains(name); }
  [[nodiscard]] const tensor_metadata& metadata() const noexcept { return metadata_; }

  /// These throw if there is no such tensor. A type that Troupe lacks, such as BOOL, is read as unsigned
  /// integers of its size.
  [[nodiscard]] std::string_view code(const std::string& name) const { return at(name).code; }
  [[nodiscard]] const array_spec& spec(const std::string& name) const { return at(name).spec; }
  [[nodiscard]] array read(const std::string& name) const;

  /// Fills a contiguous view of the tensor's type with its elements from `first` on.
  void read(const std::string& name, std::int64_t first, const array_view& target) const;

private:
  struct entry {
    array_spec spec;
    std::int64_t offset;
    std::string code;
  };

  tensor_file(disk& files, std::filesystem::path file, std::int64_t first, std::int64_t size);
  void read_entries(std::string_view header, std::int64_t start, std::int64_t size);
  [[nodiscard]] const entry& at(const std::string& name) const;

  disk* files_;
  std::filesystem::path file_;
  std::map<std::string, entry> entries_;
  tensor_metadata metadata_;
};

}  // namespace troupe
