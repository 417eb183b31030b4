#include <troupe/actors/checkpoints/format/manifest.hpp>
#include <troupe/actors/checkpoints/format/table_file.hpp>
#include <troupe/cli/data/array_file.hpp>
#include <troupe/messages/device_name.hpp>
#include <troupe/runtime/lanes/framing.hpp>
#include <troupe/runtime/links/handshake.hpp>
#include <troupe/runtime/loop/future_state.hpp>
#include <troupe/runtime/os/os_disk.hpp>
#include <troupe/runtime/os/os_environment.hpp>

#include <sys/mman.h>
#include <tests/fuzz/targets.hpp>

namespace troupe::test {
namespace {

void demand(bool holds, const char* what) {
  if (!holds) {
    throw std::logic_error{what};
  }
}

/// The path of a file in memory that holds `contents`, until the next call.
std::string file_with(std::string_view contents) {
  static const int file = memfd_create("input", MFD_CLOEXEC);
  demand(ftruncate(file, 0) == 0 && pwrite(file, contents.data(), contents.size(), 0) == std::ssize(contents),
         "cannot write the input");
  return fmt::format("/proc/self/fd/{}", file);
}

/// The spec, and the elements of float32 or else the bytes. A checksum stands for many.
std::string summary_of(const array& values) {
  const std::string contents = values.size() > 8 ? std::to_string(checksum_of(values.bytes()))
                               : values.type() == element_type::float32
                                   ? fmt::format("{}", fmt::join(values.values<float>(), " "))
                                   : fmt::format("{:02x}", fmt::join(values.bytes(), ""));
  return fmt::format("{} = {}", to_string(values.spec()), contents);
}

/// Gives a few bytes at a time, and takes all.
class recorded_stream final : public stream {
public:
  explicit recorded_stream(std::string_view input) : rest_{input} {}

  result<std::size_t> read(std::span<std::byte> target) override {
    const std::size_t count =
        rest_.copy(reinterpret_cast<char*>(target.data()), std::min(target.size(), 7UL));
    rest_.remove_prefix(count);
    return count;
  }
  result<std::size_t> write(std::span<const std::byte> source) override { return source.size(); }
  void on_ready(std::function<void()> /*callback*/) override {}
  [[nodiscard]] std::string local_host() const override { return {}; }
  [[nodiscard]] bool stays_on_host() const override { return true; }

private:
  std::string_view rest_;
};

std::string fuzz_handshake(std::string_view input) {
  static const auto home = make_os_environment();
  const job_settings job{.secret = "a secret"};
  link_security security{job};
  result<bool> outcome = false;
  for (const link_role role : {link_role::dialler, link_role::acceptor}) {
    std::unique_ptr<stream> connection = std::make_unique<recorded_stream>(input);
    handshake own{*home, role, security};
    outcome = own.advance(connection);
    demand(!own.succeeded(), "a stranger has passed the handshake");
  }
  return outcome.value() ? "over" : "under way";
}

/// Its peer has shared one page, as segment 1.
class silent_lane final : public lane, private segment_exchange {
public:
  silent_lane() { accept_file(1, make_memory_file(4096)); }

  [[nodiscard]] std::string_view name() const override { return "silent"; }
  std::size_t write(std::span<const std::byte> bytes) override { return bytes.size(); }
  void flush() override {}
  [[nodiscard]] segment_exchange* segments() override { return this; }

private:
  bool send_file(std::uint64_t /*id*/, const descriptor& /*file*/) override { return false; }
  void receive_files() override {}
};

/// All that the frames hold, and then the refusal, if there is one.
std::pair<std::string, result<void>> read_frames(std::string_view input, std::size_t piece) {
  silent_lane pipe;
  event_loop loop;
  parcel_router office{loop};
  frame_reader reader;
  std::string seen;
  const auto note = [&](const frame& whole) {
    seen += fmt::format("'{}' freeing [{}]", whole.body, fmt::join(whole.header.freed_segments(), " "));
    for (const array& values : whole.arrays) {
      seen += ", " + summary_of(values);
    }
  };
  result<void> outcome = detail::attempt([&] {
    for (std::size_t done = 0; done < input.size(); done += piece) {
      reader.feed(pipe, std::as_bytes(std::span{input.substr(done, piece)}), office, note);
    }
  });
  return {seen, outcome};
}

std::string fuzz_frames(std::string_view input) {
  const auto [seen, outcome] = read_frames(input, input.size());
  demand(read_frames(input, 3).first == seen, "the frames depend on how their bytes arrive");
  outcome.value();
  return seen;
}

std::string summary_of(const cli::array_location& where) {
  cli::array_file file{where};
  const array values = array::allocate({element_type::float32, file.spec().shape});
  file.read_into(values.writable());
  return summary_of(values);
}

std::string fuzz_array_file(std::string_view input) {
  return summary_of(cli::array_location{.file = file_with(input)});
}

std::string fuzz_npz(std::string_view input) {
  const std::string archive = file_with(input);
  std::string seen;
  for (const std::string& member : cli::list_members(archive)) {
    seen += fmt::format("{}: {}; ", member, summary_of(cli::array_location{archive, member}));
  }
  return seen;
}

/// Gives each table's row of key 7.
std::string fuzz_export(std::string_view input) {
  os_disk files;
  const stored_model stored{files, file_with(input)};
  std::string seen = fmt::format("{} weights", stored.weights().size());
  for (const auto& [name, table] : stored.tables()) {
    const row_store rows = read_whole_table(stored, name);
    const array keys = array::copy_of(std::array<std::uint64_t, 1>{7});
    const array row = array::allocate({element_type::float32, {table.spec.shape.at(1)}});
    rows.read(key_span::of(keys), row.writable().values<float>());
    seen += fmt::format(", {} with seed {}: {}", name, table.seed, summary_of(row));
  }
  return seen;
}

std::string fuzz_safetensors(std::string_view input) {
  os_disk files;
  const tensor_file file{files, file_with(input)};
  std::string seen;
  for (const std::string& name : file.names()) {
    demand(file.spec(name).size_bytes() < std::ssize(input), "a tensor is larger than its file");
    const result<array> values = detail::attempt([&] { return file.read(name); });
    demand(bool{values}, "a tensor is listed, and cannot be read");
    seen += fmt::format("{}: {}; ", name, summary_of(values.value()));
  }
  return seen;
}

/// The input is what follows the first line. No fuzzer would guess the checksum there.
std::string fuzz_manifest(std::string_view input) {
  const std::string rest = "\n" + std::string{input};
  const std::string text =
      fmt::format(R"({{"checksum": "{:016x}",{})", checksum_of(std::as_bytes(std::span{rest})), rest);
  const manifest read = detail::attempt([&] { return manifest::decode(text); }).value();
  const std::string written = read.encode();
  demand(manifest::decode(written).encode() == written, "a manifest changes when it is written and read");
  std::string seen = fmt::format("step {} of {} slices", read.step, read.slices);
  for (const manifest::entry& parameter : read.parameters) {
    seen +=
        fmt::format(", {} {} at version {}", parameter.name, to_string(parameter.spec), parameter.version);
  }
  return seen + fmt::format(", {} files", read.files.size());
}

std::string fuzz_array_json(std::string_view input) {
  const array_view view = array_view::from_array_interface(input);
  const array_view again = array_view::from_array_interface(view.to_array_interface());
  demand(
      again.data() == view.data() && again.spec() == view.spec() && again.contiguous() == view.contiguous(),
      "a view changes when it is written and read");
  std::ignore = array_view::from_cuda_array_interface(input);
  return fmt::format("{} at {} by [{}]", to_string(view.spec()), fmt::ptr(view.data()),
                     fmt::join(view.strides(), " "));
}

std::string fuzz_device_name(std::string_view input) {
  const device_name name = device_name::parse(input);
  demand(device_name::parse(to_string(name)) == name, "a name changes when it is written and read");
  return to_string(name);
}

}  // namespace

const std::map<std::string, std::function<std::string(std::string_view)>>& fuzz_targets() {
  // One reader takes IDX and NPY. They differ in the inputs that they start from.
  static const std::map<std::string, std::function<std::string(std::string_view)>> targets{
      {"handshake", fuzz_handshake},   {"frames", fuzz_frames},           {"idx", fuzz_array_file},
      {"npy", fuzz_array_file},        {"safetensors", fuzz_safetensors}, {"manifest", fuzz_manifest},
      {"array_json", fuzz_array_json}, {"device_name", fuzz_device_name}, {"npz", fuzz_npz},
      {"export", fuzz_export}};
  return targets;
}

}  // namespace troupe::test
