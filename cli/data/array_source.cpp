#include <troupe/cli/data/array_source.hpp>
#include <troupe/messages/text/fail.hpp>

#include <zip.h>
#include <zlib.h>

#include <algorithm>
#include <utility>

namespace troupe::cli {
namespace {

constexpr std::int64_t max_deflate_ratio = 1032;

/// Gzipped or not.
class file_source final : public array_source {
public:
  explicit file_source(std::filesystem::path path)
      : path_{std::move(path)}, file_{gzopen(path_.c_str(), "rbe"), gzclose} {
    if (!file_) {
      throw system_failure("cannot open it");
    }
  }

  std::size_t read(std::span<std::byte> target) override {
    const std::size_t count = gzfread(target.data(), 1, target.size(), file_.get());
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) {
      throw system_failure("cannot read it");
    }
    if (status != Z_OK) {
      refuse("its gzip data is {}", status == Z_BUF_ERROR ? "truncated" : "corrupt");
    }
    return count;
  }

  [[nodiscard]] bool is_too_small_for(std::int64_t bytes) const override {
    std::error_code unknown;  // A pipe has no size.
    const auto on_disk = static_cast<std::int64_t>(std::filesystem::file_size(path_, unknown));
    return !unknown && bytes / (gzdirect(file_.get()) == 1 ? 1 : max_deflate_ratio) > on_disk;
  }

private:
  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
};

using zip_pointer = std::unique_ptr<zip_t, decltype(&zip_discard)>;

zip_pointer open_zip(const std::filesystem::path& file) {
  int code = 0;
  zip_pointer opened{zip_open(file.c_str(), ZIP_RDONLY, &code), zip_discard};
  if (!opened) {
    zip_error_t cause;
    zip_error_init_with_code(&cause, code);
    const std::string reason = zip_error_strerror(&cause);
    zip_error_fini(&cause);
    refuse("cannot open it as an NPZ file: {}", reason);
  }
  return opened;
}

class member_source final : public array_source {
public:
  explicit member_source(const array_location& where)
      : archive_{open_zip(where.file)},
        member_{zip_fopen(archive_.get(), where.member.c_str(), 0), zip_fclose} {
    zip_stat_t claimed;
    if (!member_ || zip_stat(archive_.get(), where.member.c_str(), 0, &claimed) != 0) {
      refuse("cannot open it: {}", zip_strerror(archive_.get()));
    }
    most_bytes_ =
        std::min<std::uint64_t>(claimed.size, std::filesystem::file_size(where.file) * max_deflate_ratio);
  }

  std::size_t read(std::span<std::byte> target) override {
    const zip_int64_t count = zip_fread(member_.get(), target.data(), target.size());
    if (count < 0) {
      refuse("its zipped data is corrupt: {}", zip_file_strerror(member_.get()));
    }
    return count;
  }

  [[nodiscard]] bool is_too_small_for(std::int64_t bytes) const override {
    return std::cmp_greater(bytes, most_bytes_);
  }

private:
  zip_pointer archive_;
  std::unique_ptr<zip_file_t, decltype(&zip_fclose)> member_;
  std::uint64_t most_bytes_ = 0;
};

}  // namespace

std::unique_ptr<array_source> array_source::open(const array_location& where) {
  if (where.member.empty()) {
    return std::make_unique<file_source>(where.file);
  }
  return std::make_unique<member_source>(where);
}

std::vector<std::string> list_members(const std::filesystem::path& archive) {
  const zip_pointer opened = open_zip(archive);
  std::vector<std::string> names;
  for (zip_int64_t index = 0; index < zip_get_num_entries(opened.get(), 0); ++index) {
    if (const char* name = zip_get_name(opened.get(), index, 0)) {
      names.emplace_back(name);
    }
  }
  return names;
}

}  // namespace troupe::cli
