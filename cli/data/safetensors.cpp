#include <troupe/cli/data/safetensors.hpp>
#include <troupe/messages/fail.hpp>

#include <nlohmann/json.hpp>
#include <unistd.h>

namespace troupe::cli {
namespace {

namespace fs = std::filesystem;

std::string encode(const proto::Model& model, const array& weights) {
  auto tensors = nlohmann::ordered_json::object();
  std::int64_t offset = 0;
  for (const proto::Model::Parameter& parameter : model.parameters()) {
    const array_spec spec{element_type::float32, {parameter.shape().begin(), parameter.shape().end()}};
    tensors[parameter.name()] = {
        {"dtype", "F32"}, {"shape", spec.shape}, {"data_offsets", {offset, offset + spec.size_bytes()}}};
    offset += spec.size_bytes();
  }
  std::string header = tensors.dump();
  header.resize((header.size() + 7) / 8 * 8,
                ' ');  // So that the weights are aligned when the file is mapped.
  const std::uint64_t length = header.size();
  return std::string{reinterpret_cast<const char*>(&length), sizeof length}.append(header).append(
      reinterpret_cast<const char*>(weights.bytes().data()), weights.bytes().size());
}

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

void save_safetensors(disk& files, const fs::path& file, const proto::Model& model, const array& weights) {
  const std::string contents = encode(model, weights);
  if (std::error_code ignored; fs::is_other(file, ignored)) {  // A pipe or a device cannot be replaced.
    files.write(file, std::as_bytes(std::span{contents}));
    return;
  }
  const fs::path target = destination(file);
  const fs::path draft = target.parent_path() / fmt::format(".troupe-{}.tmp", getpid());
  try {
    files.write(draft, std::as_bytes(std::span{contents}));
    files.sync(draft);
    files.rename(draft, target);
  } catch (const error& failure) {
    files.remove(draft);
    throw failure.during("saving to " + file.string());
  }
}

}  // namespace troupe::cli
