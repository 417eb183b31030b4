#include <troupe/cli/data/weights_file.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/os/os_disk.hpp>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

namespace troupe::cli {
namespace {

namespace fs = std::filesystem;

/// Where a link leads, so that the file is replaced and not the link.
fs::path destination(const fs::path& file) {
  constexpr int max_links = 40;
  std::error_code failure;
  fs::path place = fs::absolute(file);
  for (int links = 0; links < max_links && fs::is_symlink(place, failure);
       ++links) {  // Its end may not exist yet.
    place = place.parent_path() / fs::read_symlink(place);
  }
  const fs::path resolved = fs::weakly_canonical(place, failure);
  return failure ? place : resolved;
}

/// Writes a draft that has the mode of the file which it will replace, and its owner and group where that is
/// allowed. It is never more open than that file.
void write_draft(disk& files, const fs::path& draft, const fs::path& target,
                 std::vector<tensor_source> tensors, const tensor_metadata& metadata) {
  struct stat old{};
  if (stat(target.c_str(), &old) < 0) {
    save_tensors(files, draft, std::move(tensors), metadata);
    return;
  }
  const descriptor opened{
      checked(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), draft.string())};
  save_tensors(files, draft, std::move(tensors), metadata);
  const bool has_group =
      fchown(opened.get(), old.st_uid, old.st_gid) == 0 || fchown(opened.get(), -1, old.st_gid) == 0;
  checked(fchmod(opened.get(), old.st_mode & (has_group ? 0777U : 0707U)), draft.string());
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

void save_weights(const fs::path& file, std::vector<tensor_source> tensors, const tensor_metadata& metadata) {
  if (std::error_code ignored; fs::is_other(file, ignored)) {  // A pipe or a device cannot be replaced.
    std::ofstream stream{file, std::ios::binary};
    encode_tensors(
        std::move(tensors),
        [&](std::span<const std::byte> piece) {
          if (!stream.write(reinterpret_cast<const char*>(piece.data()), std::ssize(piece)).flush()) {
            throw system_failure("saving to " + file.string());
          }
        },
        metadata);
    return;
  }
  os_disk files;
  const fs::path target = destination(file);
  const fs::path draft = target.parent_path() / fmt::format(".troupe-{}.tmp", getpid());
  try {
    files.remove(draft);
    write_draft(files, draft, target, std::move(tensors), metadata);
    files.rename(draft, target);
    files.sync(target.parent_path() / ".");
  } catch (const error& failure) {
    files.remove(draft);
    throw failure.during("saving to " + file.string());
  }
}

}  // namespace troupe::cli
