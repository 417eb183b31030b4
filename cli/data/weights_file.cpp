#include <troupe/cli/data/weights_file.hpp>
#include <troupe/messages/fail.hpp>
#include <troupe/runtime/os/os_disk.hpp>

#include <unistd.h>

#include <fstream>

namespace troupe::cli {
namespace {

namespace fs = std::filesystem;

/// Where a link leads, so that the file is replaced and not the link.
fs::path destination(const fs::path& file) {
  std::error_code failure;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(file), failure);
  return failure ? fs::absolute(file) : resolved;
}

}  // namespace

void check_can_save(const fs::path& file) {
  const std::string activity = "cannot save to " + file.string();
  std::error_code ignored;
  if (fs::is_directory(file, ignored) || !file.has_filename()) {
    throw system_failure(activity, EISDIR);
  }
  const fs::path needed = fs::is_other(file, ignored) ? file : destination(file).parent_path() / ".";
  if (access(needed.c_str(), W_OK) < 0 || (access(file.c_str(), F_OK) < 0 && errno != ENOENT)) {
    throw system_failure(activity);
  }
}

void save_weights(const fs::path& file, std::vector<tensor_source> tensors) {
  if (std::error_code ignored; fs::is_other(file, ignored)) {  // A pipe or a device cannot be replaced.
    std::ofstream stream{file, std::ios::binary};
    encode_tensors(std::move(tensors), [&](std::span<const std::byte> piece) {
      if (!stream.write(reinterpret_cast<const char*>(piece.data()), std::ssize(piece)).flush()) {
        throw system_failure("saving to " + file.string());
      }
    });
    return;
  }
  os_disk files;
  const fs::path target = destination(file);
  const fs::path draft = target.parent_path() / fmt::format(".troupe-{}.tmp", getpid());
  try {
    save_tensors(files, draft, std::move(tensors));
    files.rename(draft, target);
  } catch (const error& failure) {
    files.remove(draft);
    throw failure.during("saving to " + file.string());
  }
}

}  // namespace troupe::cli
