#include <troupe/cli/train/model_file.hpp>
#include <troupe/kernels/backward.hpp>
#include <troupe/kernels/programs/trace_shapes.hpp>
#include <troupe/runtime/os/descriptor.hpp>

#include <fcntl.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace troupe::cli {
namespace {

constexpr std::string_view default_model =
#include <troupe/cli/train/default_model.inc>
    ;

constexpr std::size_t max_file_size = std::size_t{4} << 20;

std::string read_text(const std::filesystem::path& file) {
  const descriptor opened{checked(open(file.c_str(), O_RDONLY | O_CLOEXEC), file.string())};
  std::string text(max_file_size + 1, '\0');
  std::size_t size = 0;
  while (const ssize_t count = checked(read(opened.get(), &text[size], text.size() - size), file.string())) {
    size += count;
  }
  if (size > max_file_size) {
    refuse("{}: a model file may have at most {} bytes", file.string(), max_file_size);
  }
  text.resize(size);
  return text;
}

/// Drops a byte-order mark, and ends every line with a line feed.
std::string plain_text(std::string_view text, const std::string& source) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    refuse_line(source, 1, "the file is UTF-16; save it as UTF-8");
  }
  text.remove_prefix(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
  std::string plain;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (!text.substr(i).starts_with("\r\n")) {
      plain += text[i] == '\r' ? '\n' : text[i];
    }
  }
  return plain;
}

void check_variable_name(const std::string& name) {
  const auto allowed = [](char c) { return c > ' ' && c <= '~' && c != '@'; };
  if (name == "__metadata__") {
    refuse("'{}' cannot be a name: safetensors files reserve it", name);
  }
  if (name.empty() || !std::ranges::all_of(name, allowed)) {
    refuse("'{}' cannot be a name: use ASCII letters, digits and punctuation other than '@'", name);
  }
}

proto::Model::Parameter check_parameter(const parameter_entry& entry, const std::int64_t memory) {
  if (entry.name.empty() || entry.shape.empty()) {
    refuse("a parameter needs a name and a shape");
  }
  check_variable_name(entry.name);
  const array_spec spec{element_type::float32, entry.shape};
  if (std::ranges::min(entry.shape) < 1 || spec.size_bytes() > memory) {
    refuse("parameter '{}' is {}, which is {}", entry.name, to_string(spec),
           std::ranges::min(entry.shape) < 1 ? "not a shape of positive lengths"
                                             : "more than this machine's memory");
  }
  const std::int64_t inputs = spec.size() / entry.shape[0];
  const double bound =
      entry.bound.value_or(entry.shape.size() > 1 ? 1 / std::sqrt(static_cast<double>(inputs)) : 0);
  if (bound < 0 || !std::islessequal(bound + std::abs(entry.mean), std::numeric_limits<float>::max())) {
    refuse("parameter '{}' needs a finite mean, and a finite bound that is not negative", entry.name);
  }
  proto::Model::Parameter parameter;
  parameter.set_name(entry.name);
  parameter.mutable_shape()->Add(entry.shape.begin(), entry.shape.end());
  parameter.set_bound(bound);
  parameter.set_mean(entry.mean);
  return parameter;
}

class model_compiler {
public:
  model_compiler(model_text text, const std::string& source, const operator_registry& operators,
                 data_shape data)
      : text_{std::move(text)}, source_{source}, operators_{operators}, data_{data} {}

  proto::Model compile() {
    const std::int64_t memory = std::int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
    for (const auto& entry : text_.parameters) {
      at(entry.line, [&] { *model_.add_parameters() = check_parameter(entry.value, memory); });
    }
    for (const auto& entry : text_.operators) {
      at(entry.line, [&] {
        const operator_descriptor& added =
            forward_.emplace_back(operators_.describe(entry.value.type, entry.value.arguments));
        for (const std::string& name : added.outputs()) {
          if (name != detail::temporary_name && name != unused_name) {
            check_variable_name(name);
          }
        }
      });
    }
    // Slices differ in size, so the model must not fit just one.
    trace(1);
    derive(trace(64));
    model_.set_scores(text_.scores.value);
    model_.set_loss(text_.loss.value);
    return std::move(model_);
  }

private:
  template <class Work>
  void at(int line, const Work& work) const {
    try {
      work();
    } catch (const operator_error& failure) {
      refuse_line(source_, text_.operators[failure.position()].line, failure.what());
    } catch (const error& failure) {
      refuse_line(source_, line, failure.what());
    }
  }

  /// Checks the forward pass on `count` samples, and returns the specs of the variables that it starts with.
  variable_specs trace(std::int64_t count) const {  // NOLINT(modernize-use-nodiscard)
    variable_specs given{{features_variable, {element_type::float32, {count, data_.features}}},
                         {labels_variable, {element_type::int64, {count}}}};
    for (const auto& [entry, line] : text_.parameters) {
      if (!given.emplace(entry.name, array_spec{element_type::float32, entry.shape}).second) {
        refuse_line(source_, line, fmt::format("the name '{}' is taken", entry.name));
      }
    }
    variable_specs all = given;
    for (std::size_t i = 0; i < forward_.size(); ++i) {
      at(text_.operators[i].line, [&] {
        const operation op = operators_.instantiate(forward_[i]);
        explain_failure([&] { return "operator " + op.type(); }, [&] { trace_shapes(op, all); });
      });
    }
    const auto check_result = [&](const char* field, const on_line<std::string>& named, const extents& shape,
                                  const char* wanted) {
      at(named.line, [&] {
        if (named.value.empty()) {
          refuse("'{}' is missing; it names the variable that is float32{}", field, wanted);
        }
        if (const array_spec& spec = spec_in(all, named.value);
            spec != array_spec{element_type::float32, shape}) {
          refuse("'{}' must be float32{}, but with {} samples and {} classes '{}' is {}", field, wanted,
                 count, data_.classes, named.value, to_string(spec));
        }
      });
    };
    check_result("scores", text_.scores, {count, data_.classes}, "[samples, CLASSES]");
    check_result("loss", text_.loss, {count}, "[samples]");
    return given;
  }

  void derive(const variable_specs& given) {
    std::vector<std::string> names;
    for (const auto& [entry, line] : text_.parameters) {
      const auto reads = [&name = entry.name](const operator_descriptor& op) {
        return std::count(op.inputs().begin(), op.inputs().end(), name) > 0;
      };
      if (std::ranges::none_of(forward_, reads)) {
        refuse_line(source_, line, fmt::format("no operator uses parameter '{}'", entry.name));
      }
      names.push_back(entry.name);
    }
    at(text_.loss.line, [&] {
      const auto backward = derive_backward(operators_, forward_, given, text_.loss.value, names);
      model_.mutable_backward()->Add(backward.begin(), backward.end());
    });
    model_.mutable_forward()->Add(forward_.begin(), forward_.end());
  }

  model_text text_;
  const std::string& source_;
  const operator_registry& operators_;
  data_shape data_;
  std::vector<operator_descriptor> forward_;
  proto::Model model_;
};

}  // namespace

proto::Model compile_model(std::string_view text, const std::string& source,
                           const operator_registry& operators, data_shape data) {
  return model_compiler{parse_model(plain_text(text, source), source, operators, data), source, operators,
                        data}
      .compile();
}

proto::Model load_model(const std::filesystem::path& file, const operator_registry& operators,
                        data_shape data) {
  return file.empty() ? compile_model(default_model, "the default model", operators, data)
                      : compile_model(read_text(file), file.string(), operators, data);
}

std::vector<std::string> operator_types(const proto::Model& model) {
  std::vector<std::string> types;
  for (const auto* pass : {&model.forward(), &model.backward()}) {
    std::ranges::transform(*pass, std::back_inserter(types),
                           [](const operator_descriptor& op) { return op.type(); });
  }
  return types;
}

}  // namespace troupe::cli
