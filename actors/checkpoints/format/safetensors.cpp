#include <troupe/actors/checkpoints/format/safetensors.hpp>
#include <troupe/messages/arrays/writable_bytes.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/json.hpp>

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

namespace troupe {
namespace {

/// In the order of element_type.
constexpr std::array<std::string_view, detail::element_type_count> type_codes{
    "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "F16", "BF16", "F32", "F64"};

std::optional<element_type> type_for(std::string_view code) {
  if (code == "BOOL" || code == "F8_E4M3" || code == "F8_E5M2") {
    return element_type::uint8;
  }
  const auto* found = std::ranges::find(type_codes, code == "C64" ? "U64" : code);
  return found != type_codes.end() ? std::optional{static_cast<element_type>(found - type_codes.begin())}
                                   : std::nullopt;
}

/// It fits a second-level cache, so the checksum and the copy to or from the file share one read of memory.
constexpr std::size_t piece_size = std::size_t{512} << 10;

class digester {
public:
  digester() { XXH3_64bits_reset(state_.get()); }

  void add(std::span<const std::byte> piece) {
    XXH3_64bits_update(state_.get(), piece.data(), piece.size());
    bytes_ += std::ssize(piece);
  }

  [[nodiscard]] file_digest digest() const { return {bytes_, XXH3_64bits_digest(state_.get())}; }

private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(), XXH3_freeState};
  std::int64_t bytes_ = 0;
};

std::string header_of(std::span<const tensor_source> tensors, const tensor_metadata& metadata) {
  std::set<std::string_view> names;
  std::string header = metadata.empty() ? "{" : R"({"__metadata__":)" + nlohmann::json(metadata).dump();
  std::int64_t offset = 0;
  for (const auto& [name, spec, produce, code] : tensors) {
    if (!names.insert(name).second) {
      refuse("two tensors are named '{}'", name);
    }
    header += fmt::format(R"({}{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                          header.size() > 1 ? "," : "", nlohmann::json(name).dump(),
                          code.empty() ? type_code(spec.type) : code, fmt::join(spec.shape, ","), offset,
                          offset + spec.size_bytes());
    offset += spec.size_bytes();
  }
  header += '}';
  header.resize((header.size() + 7) / 8 * 8, ' ');
  explain_failure([&] { return fmt::format("listing {} tensors", tensors.size()); },
                  [&] { check_json_limits(header); });
  return header;
}

}  // namespace

std::string_view type_code(element_type type) {
  return type_codes.at(static_cast<std::size_t>(type));
}

tensor_source tensor_of(std::string name, const array& values) {
  return {std::move(name), values.spec(), [values](const byte_sink& sink) { sink(values.bytes()); }};
}

void encode_tensors(std::vector<tensor_source> tensors, const byte_sink& sink,
                    const tensor_metadata& metadata) {
  std::ranges::stable_sort(tensors, std::greater{},
                           [](const tensor_source& tensor) { return size_of(tensor.spec.type); });
  std::vector<std::byte> gathered;
  std::int64_t produced = 0;
  const byte_sink gather = [&](std::span<const std::byte> piece) {
    produced += std::ssize(piece);
    if (gathered.size() + piece.size() > piece_size) {
      sink(gathered);
      gathered.clear();
    }
    for (; piece.size() > piece_size; piece = piece.subspan(piece_size)) {
      sink(piece.first(piece_size));
    }
    gathered.insert(gathered.end(), piece.begin(), piece.end());
  };
  const std::string header = header_of(tensors, metadata);
  const std::uint64_t length = header.size();
  gather(std::as_bytes(std::span{&length, 1}));
  gather(std::as_bytes(std::span{header}));
  for (tensor_source& tensor : tensors) {
    produced = 0;
    std::exchange(tensor.produce, nullptr)(gather);
    if (produced != tensor.spec.size_bytes()) {
      fail(errc::invalid_state, "tensor '{}' is {}, but has {} bytes", tensor.name, to_string(tensor.spec),
           produced);
    }
  }
  sink(gathered);
}

std::uint64_t checksum_of(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

file_digest digest_of(disk& files, const std::filesystem::path& file) {
  const std::int64_t size = files.size(file);
  std::vector<std::byte> buffer(std::min<std::size_t>(size, piece_size));
  digester whole;
  for (std::int64_t offset = 0; offset < size; offset += std::ssize(buffer)) {
    const std::span piece = std::span{buffer}.first(std::min(std::ssize(buffer), size - offset));
    files.read(file, offset, piece);
    whole.add(piece);
  }
  return whole.digest();
}

file_digest save_tensors(disk& files, const std::filesystem::path& file, std::vector<tensor_source> tensors,
                         const tensor_metadata& metadata) {
  digester whole;
  files.write_synced(file, [&](const disk::sink& write) {
    encode_tensors(
        std::move(tensors),
        [&](std::span<const std::byte> piece) {
          write(piece);
          whole.add(piece);
        },
        metadata);
  });
  return whole.digest();
}

tensor_file::tensor_file(disk& files, std::filesystem::path file, std::int64_t first, std::int64_t size)
    : files_{&files}, file_{std::move(file)} {
  std::int64_t length = 0;
  files.read(file_, first, std::as_writable_bytes(std::span{&length, 1}));
  if (length < 0 || length > std::min(max_json_bytes, size - 8)) {
    if (std::memcmp(&length, "PK\3\4", 4) == 0) {
      refuse("{} is a ZIP archive, as torch.save writes, and no safetensors file", file_.string());
    }
    refuse("{} is no safetensors file: its header claims {} bytes", file_.string(), length);
  }
  std::string header(length, '\0');
  files.read(file_, first + 8, std::as_writable_bytes(std::span{header}));
  explain_failure([&] { return file_.string(); },
                  [&] { read_entries(header, first + 8 + length, size - 8 - length); });
}

std::optional<tensor_file> tensor_file::inner(const std::string& name, std::string_view mark) const {
  const entry& found = at(name);
  std::string start(mark.size(), '\0');
  if (found.spec.size_bytes() >= 8 + std::ssize(mark)) {
    files_->read(file_, found.offset + 8, std::as_writable_bytes(std::span{start}));
  }
  return start == mark ? std::optional{tensor_file{*files_, file_, found.offset, found.spec.size_bytes()}}
                       : std::nullopt;
}

void tensor_file::read_entries(std::string_view header, std::int64_t start, std::int64_t size) {
  const nlohmann::json parsed = parse_json_object(header);
  for (const auto& [name, fields] : parsed.items()) {
    if (name == "__metadata__") {
      for (const auto& [key, value] : fields.items()) {
        metadata_.emplace(key, value.is_string() ? value.get<std::string>() : "");
      }
      continue;
    }
    const auto code = fields.at("dtype").get<std::string>();
    const std::optional<element_type> type = type_for(code);
    const extents offsets = read_integers(fields.at("data_offsets"), "data_offsets");
    const array_spec spec{type.value_or(element_type::uint8), read_integers(fields.at("shape"), "shape")};
    if (!type || offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0] || offsets[1] > size ||
        offsets[1] - offsets[0] != spec.size_bytes()) {
      refuse("tensor '{}' has an unknown type, or offsets that do not fit", name);
    }
    entries_.emplace(name, entry{spec, start + offsets[0], code});
  }
}

std::vector<std::string> tensor_file::names() const {
  std::vector<std::string> all;
  std::ranges::transform(entries_, std::back_inserter(all), [](const auto& named) { return named.first; });
  return all;
}

const tensor_file::entry& tensor_file::at(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    fail(errc::not_found, "{} has no tensor '{}'", file_.string(), name);
  }
  return found->second;
}

array tensor_file::read(const std::string& name) const {
  array whole = array::allocate(spec(name));
  read(name, 0, whole.writable());
  return whole;
}

void tensor_file::read(const std::string& name, std::int64_t first, const array_view& target) const {
  const entry& found = at(name);
  if (target.type() != found.spec.type || first < 0 || target.size() > found.spec.size() - first) {
    refuse("{}: tensor '{}' is {}, and has no {} from element {} on", file_.string(), name,
           to_string(found.spec), to_string(target.spec()), first);
  }
  files_->read(file_, found.offset + (first * size_of(target.type())), writable_bytes(target));
}

}  // namespace troupe
