#include <troupe/actors/checkpoints/format/stored_model.hpp>
#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/actors/checkpoints/saving/warm_start.hpp>
#include <troupe/messages/text/fail.hpp>

namespace troupe {
namespace {

using weight_map = std::map<std::string, stored_model::weight>;

/// Adam and AdamW have the same state.
std::string_view family_of(std::string_view optimizer) {
  return optimizer == "adamw" ? "adam" : optimizer;
}

/// Takes the entry out of `left`, and notes in `plan` what becomes of it.
void match(proto::WarmStart& plan, weight_map& left, const std::string& name, const std::string& optimizer,
           const std::function<bool(const array_spec&)>& fits) {
  const auto found = left.extract(name);
  proto::WarmStart::Use use = proto::WarmStart::NOTHING;
  if (!found) {
    plan.add_unmatched(fmt::format("'{}' is not there", name));
  } else if (!is_float(found.mapped().spec.type) || !fits(found.mapped().spec)) {
    plan.add_unmatched(
        fmt::format("'{}' is {} there, which does not fit", name, to_string(found.mapped().spec)));
  } else if (plan.optimizer_state() && family_of(found.mapped().optimizer) == family_of(optimizer)) {
    use = proto::WarmStart::ALL_SLOTS;
  } else {
    use = proto::WarmStart::WEIGHTS;
    if (plan.optimizer_state()) {
      plan.add_unmatched(fmt::format("'{}' has no state of {} there", name, optimizer));
    }
  }
  plan.add_uses(use);
}

}  // namespace

std::filesystem::path locate_weights(disk& files, const std::filesystem::path& given) {
  if (is_checkpoint(files, given)) {
    return verify_checkpoint(files, given).folder;
  }
  if (!files.exists(given)) {
    refuse("{} does not exist", given.string());
  }
  if (!files.exists(given / ".")) {
    return given;
  }
  const folder_survey survey = survey_while_written(files, given);
  if (!survey.newest) {
    refuse("{} holds no checkpoint; to start from a safetensors file, name that", given.string());
  }
  return survey.newest->folder;
}

proto::WarmStart plan_warm_start(disk& files, proto::WarmStart given, const catalog& wanted) {
  given.set_source(locate_weights(files, given.source()));
  const stored_model stored{files, given.source()};
  const auto optimizer = [&](const auto& entry) {
    return wanted.wire().optimizers(entry.optimizer()).type();
  };
  weight_map weights = given.only_tables() ? weight_map{} : stored.weights();
  given.mutable_uses()->Resize(given.only_tables() ? wanted.parameters() : 0, proto::WarmStart::NOTHING);
  for (int number = given.uses_size(); number < wanted.parameters(); ++number) {
    match(given, weights, wanted.name(number), optimizer(wanted.wire().parameters(number)),
          [&](const array_spec& spec) { return spec.shape == wanted.spec(number).shape; });
  }
  weight_map tables = stored.tables();
  for (const proto::Catalog::Table& table : wanted.wire().tables()) {
    if (const auto keys = stored.weights().find(table.name() + ".keys"); keys != stored.weights().end()) {
      refuse("in {}, '{}' must be a float32 matrix with a row for each of '{}', and those must have 64 bits",
             given.source(), table.name(), keys->first);
    }
    match(given, tables, table.name(), optimizer(table),
          [&](const array_spec& spec) { return spec.shape.at(1) == table.width(); });
  }
  for (const weight_map* left : {&weights, &tables}) {
    for (const auto& [name, entry] : *left) {
      given.add_unmatched(fmt::format("'{}' is only there", name));
    }
  }
  if (!given.only_tables() &&
      std::ranges::all_of(given.uses(), [](int use) { return use == proto::WarmStart::NOTHING; })) {
    refuse("nothing in {} fits this run{}", given.source(),
           given.unmatched().empty() ? "" : ": " + given.unmatched(0));
  }
  return given;
}

}  // namespace troupe
