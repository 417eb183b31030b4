#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/os/descriptor.hpp>
#include <troupe/runtime/settings/secret.hpp>
#include <troupe/runtime/settings/settings.hpp>

#include <fcntl.h>
#include <openssl/rand.h>
#include <sys/stat.h>

#include <array>
#include <cstdlib>

namespace troupe {
namespace {

constexpr std::size_t max_secret_size = 4096;

std::filesystem::path config_folder() {
  const named_values variables = process_variables();
  if (std::string folder = value_of(variables, "XDG_CONFIG_HOME"); folder.starts_with('/')) {
    return folder;
  }
  const std::filesystem::path home = value_of(variables, "HOME");
  if (home.empty()) {
    refuse("neither HOME nor XDG_CONFIG_HOME is set");
  }
  return home / ".config";
}

/// Many processes may do this at once, on many hosts. Of their whole drafts, one gets the name.
void make_secret(const std::filesystem::path& file) {
  std::array<unsigned char, 32> bytes{};
  if (RAND_priv_bytes(bytes.data(), bytes.size()) != 1) {
    fail(errc::system, "the system has no source of randomness");
  }
  const std::string text = fmt::format("{:02x}\n", fmt::join(bytes, ""));
  const std::string activity = "making " + file.string();
  std::error_code ignored;  // Opening the draft says more.
  std::filesystem::create_directories(file.parent_path(), ignored);
  std::string draft = file.string() + ".XXXXXX";
  const descriptor opened{checked(mkostemp(draft.data(), O_CLOEXEC), activity)};
  const bool named = write(opened.get(), text.data(), text.size()) == std::ssize(text) &&
                     fsync(opened.get()) == 0 && (link(draft.c_str(), file.c_str()) == 0 || errno == EEXIST);
  const int cause = errno;
  unlink(draft.c_str());
  if (!named) {
    throw system_failure(activity, cause);
  }
}

}  // namespace

std::string trim_secret(std::string_view text) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_prefix(text.starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) {
    refuse("the secret is empty");
  }
  return std::string{text.substr(first, text.find_last_not_of(blanks) + 1 - first)};
}

std::string read_secret(const std::filesystem::path& file) {
  std::string activity = "reading the secret in " + file.string();
  const descriptor opened{open(file.c_str(), O_RDONLY | O_CLOEXEC)};
  std::string text(max_secret_size + 1, '\0');
  std::size_t size = 0;
  ssize_t count = opened ? 1 : -1;
  while (count > 0 && size < text.size()) {  // It may be a pipe.
    count = read(opened.get(), &text[size], text.size() - size);
    size += std::max<ssize_t>(count, 0);
  }
  if (count < 0) {
    refuse("{}", system_failure(activity).what());
  }
  text.resize(size);
  if (size > max_secret_size || text.find('\0') != std::string::npos) {
    refuse("{}: it is not text of at most {} bytes, in ASCII or UTF-8", activity, max_secret_size);
  }
  return explain_failure([&] { return activity; }, [&] { return trim_secret(text); });
}

void ensure_secret(job_settings& job) {
  if (!job.secret.empty()) {
    return;
  }
  try {
    const std::filesystem::path file = config_folder() / "troupe" / "token";
    struct stat found{};
    if (stat(file.c_str(), &found) < 0) {
      make_secret(file);
    } else if ((found.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
      refuse("other users have access to {}, which wants chmod 600", file.string());
    }
    job.secret = read_secret(file);
    job.secret_file = file;
  } catch (const error& failure) {
    refuse("the job needs a secret, from TROUPE_TOKEN, --token-file or the config folder: {}",
           failure.what());
  }
}

void ensure_local_secret(job_settings& job, environment& home) {
  if (!detail::attempt([&] { ensure_secret(job); })) {
    job.secret = fmt::format("{:016x}{:016x}{:016x}", home.random_number(), home.random_number(),
                             home.random_number());
  }
}

}  // namespace troupe
