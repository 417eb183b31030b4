#include <troupe/cli/data/array_file.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/messages/array.hpp>
#include <troupe/messages/arrays/typestr.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <map>

namespace troupe::cli {
namespace {

constexpr std::int64_t chunk_elements = std::int64_t{1} << 16;
constexpr std::uint32_t max_npy_header = 1U << 16U;

/// What follows `'key':` in the Python literal that heads an NPY file.
std::string_view npy_value(std::string_view header, std::string_view key) {
  const std::size_t name =
      std::min(header.find(fmt::format("'{}'", key)), header.find(fmt::format("\"{}\"", key)));
  const std::size_t start =
      name == std::string_view::npos ? name : header.find_first_not_of(": ", name + key.size() + 2);
  if (start == std::string_view::npos) {
    refuse("its NPY header has no '{}'", key);
  }
  return header.substr(start);
}

extents npy_shape(std::string_view text) {
  extents shape;
  if (text.starts_with('(') && text.find(')') != std::string_view::npos) {
    // Python 2 wrote an L after each number.
    for (text.remove_prefix(1); (text = text.substr(text.find_first_not_of(", L")))[0] != ')';) {
      const auto [end, failure] =
          std::from_chars(text.data(), text.data() + text.size(), shape.emplace_back());
      if (failure != std::errc{}) {
        break;
      }
      text.remove_prefix(end - text.data());
    }
  }
  if (!text.starts_with(')')) {
    refuse("its NPY header has a malformed shape");
  }
  return shape;
}

/// Visits the positions of a C-order array in Fortran order.
class fortran_walk {
public:
  explicit fortran_walk(const array_view& target)
      : shape_{target.shape()}, strides_{target.strides()}, index_(shape_.size()) {}

  /// In bytes.
  std::int64_t next() {
    const std::int64_t current = offset_;
    for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
      offset_ += strides_[axis];
      if (++index_[axis] < shape_[axis]) {
        break;
      }
      offset_ -= std::exchange(index_[axis], 0) * strides_[axis];
    }
    return current;
  }

private:
  extents shape_;
  extents strides_;
  extents index_;
  std::int64_t offset_ = 0;
};

}  // namespace

array_file::array_file(const array_location& where) : source_{array_source::open(where)} {
  std::array<std::byte, 4> magic{};
  read_header_bytes(magic);
  if (std::memcmp(magic.data(), "\x93NUM", magic.size()) == 0) {
    read_npy_header();
  } else {
    read_idx_header(magic);
  }
  if (source_->is_too_small_for(spec_.size_bytes())) {
    refuse_truncated();
  }
}

void array_file::refuse_truncated() const {
  refuse("it is truncated: its header claims {}, {} bytes, which is more than it holds", to_string(spec_),
         spec_.size_bytes());
}

void array_file::read_header_bytes(std::span<std::byte> target) {
  if (source_->read(target) < target.size()) {
    refuse("it is truncated: it ends inside its header");
  }
}

void array_file::read_idx_header(std::span<const std::byte, 4> magic) {
  const std::map<int, element_type> types{{0x08, element_type::uint8},   {0x09, element_type::int8},
                                          {0x0B, element_type::int16},   {0x0C, element_type::int32},
                                          {0x0D, element_type::float32}, {0x0E, element_type::float64}};
  const auto type = types.find(std::to_integer<int>(magic[2]));
  if (magic[0] != std::byte{} || magic[1] != std::byte{} || type == types.end()) {
    refuse("it is neither an IDX nor an NPY file");
  }
  std::vector<std::uint32_t> lengths(std::to_integer<std::size_t>(magic[3]));
  read_header_bytes(std::as_writable_bytes(std::span{lengths}));
  spec_.type = type->second;
  std::ranges::transform(lengths, std::back_inserter(spec_.shape),
                         [](std::uint32_t length) { return __builtin_bswap32(length); });
}

void array_file::read_npy_header() {
  std::array<char, 4> rest{};  // "PY", and the major and minor version.
  read_header_bytes(std::as_writable_bytes(std::span{rest}));
  if (rest[0] != 'P' || rest[1] != 'Y' || rest[2] < 1 || rest[2] > 3) {
    refuse("it is not an NPY file of version 1, 2 or 3");
  }
  std::uint32_t length = 0;
  read_header_bytes(std::as_writable_bytes(std::span{&length, 1}).first(rest[2] == 1 ? 2 : 4));
  if (length > max_npy_header) {
    refuse("its NPY header claims {} bytes", length);
  }
  std::string header(length, ' ');
  read_header_bytes(std::as_writable_bytes(std::span{header}));

  const std::string_view descr = npy_value(header, "descr");
  if (descr.starts_with('[')) {
    refuse("it holds records, and not plain numbers");
  }
  const std::string_view typestr = descr.substr(1, descr.find(descr[0], 1) - 1);
  const stored_type stored = parse_typestr(typestr == "|b1" ? "|i1" : typestr.substr(0, 16));
  spec_ = {stored.type, npy_shape(npy_value(header, "shape"))};
  big_endian_ = stored.big_endian;
  fortran_order_ = npy_value(header, "fortran_order").starts_with("True");
}

void array_file::read_into(const array_view& target) {
  const std::int64_t stored_size = size_of(spec_.type);
  const std::int64_t target_size = size_of(target.type());
  const array stored = array::allocate({spec_.type, {chunk_elements}});
  const array converted = array::allocate({target.type(), {chunk_elements}});
  std::byte* const raw = stored.writable().writable_data();
  fortran_walk walk{target};

  for (std::int64_t done = 0; done < target.size(); done += chunk_elements) {
    const std::int64_t count = std::min(chunk_elements, target.size() - done);
    if (std::cmp_less(source_->read({raw, static_cast<std::size_t>(count * stored_size)}),
                      count * stored_size)) {
      refuse_truncated();
    }
    for (std::int64_t i = 0; big_endian_ && stored_size > 1 && i < count; ++i) {
      std::reverse(raw + (i * stored_size), raw + ((i + 1) * stored_size));
    }
    std::byte* const output =
        fortran_order_ ? converted.writable().writable_data() : target.writable_data() + (done * target_size);
    cpu::cast(spec_.type, raw, target.type(), output, count);
    for (std::int64_t i = 0; fortran_order_ && i < count; ++i) {
      std::memcpy(target.writable_data() + walk.next(), output + (i * target_size), target_size);
    }
  }
  if (source_->read({raw, 1}) > 0) {  // This also has its checksum checked.
    refuse("it holds more than the {} that its header claims", to_string(spec_));
  }
}

}  // namespace troupe::cli
