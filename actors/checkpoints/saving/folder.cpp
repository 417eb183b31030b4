#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/messages/text/json.hpp>
#include <troupe/messages/text/spelling.hpp>
#include <troupe/runtime/loop/future_state.hpp>

#include <algorithm>

namespace troupe {
namespace {

using std::filesystem::path;

constexpr std::string_view own_prefix = "step-";
constexpr std::string_view draft_prefix = "draft-";
constexpr std::string_view removed_prefix = "removed-";
constexpr std::size_t step_digits = 12;
constexpr std::size_t tag_length = 17;

std::string own_name(std::int64_t step) {
  return fmt::format("{}{:0{}}", own_prefix, step, step_digits);
}

std::string removed_name(const path& own_folder) {
  return std::string{removed_prefix} + own_folder.filename().string().substr(own_prefix.size());
}

/// Whether `name` is the prefix, a step, and a tag of that many characters. Other names are the user's.
bool is_ours(std::string_view name, std::string_view prefix, std::size_t tag = 0) {
  return name.starts_with(prefix) && name.size() == prefix.size() + step_digits + tag &&
         name.substr(prefix.size(), step_digits).find_first_not_of("0123456789") == std::string_view::npos;
}

void check_size(disk& files, const path& file, const file_digest& wanted) {
  if (const std::int64_t size = files.size(file); size != wanted.bytes) {
    refuse("{}: it has {} bytes, and should have {}", file.string(), size, wanted.bytes);
  }
}

}  // namespace

checkpoint_options settled(checkpoint_options options, disk& files) {
  const std::string& given = options.folder.native();
  // Python's paths turn "s3://bucket" into "s3:/bucket".
  if (const std::size_t slash = given.find('/');
      slash != std::string::npos && slash > 0 && given[slash - 1] == ':') {
    refuse("the checkpoint folder {} is a URL; mount that storage, and give its path", given);
  }
  if (given.find('\0') != std::string::npos) {
    refuse("the checkpoint folder {} has a NUL in its name", printable(given));
  }
  options.folder = given.empty() ? path{} : files.resolve(options.folder);
  return options;
}

std::int64_t step_of(const path& own_folder) {
  return std::stoll(own_folder.filename().string().substr(own_prefix.size()));
}

checkpoint verify_checkpoint(disk& files, const path& own_folder) {
  const auto demand = [&, names = files.list(own_folder)](std::string_view name) {
    if (!std::ranges::binary_search(names, name, std::less{})) {
      refuse("{}", system_failure((own_folder / name).string(), ENOENT).what());
    }
    return own_folder / name;
  };
  demand(manifest::file_name);
  checkpoint found{own_folder, manifest::read(files, own_folder)};
  std::vector<std::function<void()>> checks;
  for (const auto& [name, wanted] : found.contents.files) {
    const path file = demand(name);
    check_size(files, file, wanted);
    checks.emplace_back([&files, file, checksum = wanted.checksum] {
      if (digest_of(files, file).checksum != checksum) {
        refuse("{}: its checksum is wrong", file.string());
      }
    });
  }
  files.read_at_once(checks);
  return found;
}

std::vector<path> list_checkpoints(disk& files, const path& folder) {
  std::vector<path> found;
  for (const std::string& name : files.list(folder)) {
    if (is_ours(name, own_prefix)) {
      found.insert(found.begin(), folder / name);
    }
  }
  return found;
}

std::vector<std::string> folder_survey::warnings() const {
  std::vector<std::string> lines;
  lines.reserve(drafts.size() + damaged.size());
  for (const path& draft : drafts) {
    lines.push_back(fmt::format("{} is a save that did not finish", draft.string()));
  }
  for (const auto& [own_folder, cause] : damaged) {
    lines.push_back(fmt::format("checkpoint {} is damaged: {}", own_folder.string(), cause.what()));
  }
  return lines;
}

std::vector<path> list_drafts(disk& files, const path& folder) {
  std::vector<path> drafts;
  for (const std::string& name : files.list(folder)) {
    if (is_ours(name, draft_prefix, tag_length)) {
      drafts.push_back(folder / name);
    }
  }
  return drafts;
}

folder_survey survey_folder(disk& files, const path& folder) {
  folder_survey survey{.drafts = list_drafts(files, folder)};
  std::vector<std::string> causes;
  for (const path& own_folder : list_checkpoints(files, folder)) {
    try {
      survey.newest = verify_checkpoint(files, own_folder);
      return survey;
    } catch (const error& cause) {
      // It is of a later format, or cannot be read just now. To go on from an older one would lose its steps.
      if (cause.code() == errc::invalid_state) {
        throw;
      }
      if (cause.code() == errc::system || cause.code() == errc::out_of_memory) {
        throw cause.during("reading the checkpoint " + own_folder.string());
      }
      survey.damaged.emplace_back(own_folder, cause);
      causes.emplace_back(cause.what());
    }
  }
  if (!causes.empty()) {
    fail(errc::system, "no checkpoint in {} is whole, and nothing was deleted: {}", folder.string(),
         fmt::join(causes, "; "));
  }
  return survey;
}

folder_survey survey_while_written(disk& files, const path& folder) {
  while (true) {
    const std::vector<path> before = list_checkpoints(files, folder);
    result<folder_survey> survey = detail::attempt([&] { return survey_folder(files, folder); });
    if ((survey && survey.value().newest && survey.value().damaged.empty()) ||
        std::ranges::includes(list_checkpoints(files, folder), before, std::greater{})) {
      return std::move(survey).value();
    }
  }
}

void discard_draft(disk& files, const path& draft) {
  const path aside = draft.parent_path() / removed_name(own_name(0));
  files.remove(aside);
  files.remove(detail::attempt([&] { files.rename(draft, aside); }) ? aside : draft);
}

void tidy_folder(disk& files, const folder_survey& survey) {
  for (const path& draft : survey.drafts) {
    discard_draft(files, draft);
  }
  for (const auto& [own_folder, cause] : survey.damaged) {
    path aside = own_folder.string() + ".damaged";
    for (int number = 2; files.exists(aside); ++number) {
      aside = fmt::format("{}.damaged-{}", own_folder.string(), number);
    }
    files.rename(own_folder, aside);
  }
}

path draft_path(const path& folder, std::int64_t step, std::uint64_t tag) {
  return folder / fmt::format("{}{:0{}}-{:016x}", draft_prefix, step, step_digits, tag);
}

path publish_checkpoint(disk& files, const path& draft, const manifest& contents,
                        const std::function<void()>& confirm) {
  const std::string text = contents.encode();
  files.write_synced(draft / manifest::file_name,
                     [&](const disk::sink& write) { write(std::as_bytes(std::span{text})); });
  for (const auto& [name, digest] :
       contents.files) {  // The folder may have been moved while they were written.
    check_size(files, draft / name, digest);
  }
  confirm();
  path own_folder = draft.parent_path() / own_name(contents.step);
  if (files.exists(own_folder)) {
    const path removed = draft.parent_path() / removed_name(own_folder);
    files.remove(removed);
    files.rename(own_folder, draft / removed.filename());  // This fails if the draft is gone.
    files.rename(draft / removed.filename(), removed);
  }
  files.rename(draft, own_folder);
  files.sync(own_folder);
  return own_folder;
}

std::vector<error> prune_folder(disk& files, const path& folder, int keep, std::int64_t drafts_before,
                                const std::function<void()>& confirm) {
  std::vector<error> failures;
  const auto try_to = [&](const auto& work) {
    if (const result<void> done = detail::attempt(work); !done) {
      failures.push_back(done.failure());
    }
  };
  const std::vector<path> all = list_checkpoints(files, folder);
  const std::vector<path> drafts = list_drafts(files, folder);
  confirm();
  for (std::size_t i = keep; i < all.size(); ++i) {  // Renamed first, so that none is ever seen in part.
    try_to([&] { files.rename(all[i], folder / removed_name(all[i])); });
  }
  for (const path& draft : drafts) {
    if (draft < draft_path(folder, drafts_before, 0)) {
      try_to([&] { files.remove(draft); });
    }
  }
  for (const std::string& name : files.list(folder)) {
    if (is_ours(name, removed_prefix)) {
      try_to([&] { files.remove(folder / name); });
    }
  }
  return failures;
}

}  // namespace troupe
