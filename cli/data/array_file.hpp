#pragma once

#include <troupe/cli/data/array_source.hpp>
#include <troupe/messages/array_view.hpp>

#include <memory>

namespace troupe::cli {

/// An IDX or NPY file, plain, gzipped or in an archive. Errors give the cause, and leave the file's name to
/// the caller.
class array_file {
public:
  /// Reads the header. Throws if it claims more than the file can hold.
  explicit array_file(const array_location& where);

  /// Booleans count as int8.
  [[nodiscard]] const array_spec& spec() const noexcept { return spec_; }

  /// Reads all elements into a contiguous `target` of that shape, converting their type and order. It needs
  /// little memory of its own. Throws if the file holds fewer or more.
  void read_into(const array_view& target);

private:
  void read_header_bytes(std::span<std::byte> target);
  void read_idx_header(std::span<const std::byte, 4> magic);
  void read_npy_header();
  [[noreturn]] void refuse_truncated() const;

  std::unique_ptr<array_source> source_;
  array_spec spec_;
  bool big_endian_ = true;
  bool fortran_order_ = false;
};

}  // namespace troupe::cli
