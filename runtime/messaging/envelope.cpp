#include <troupe/runtime/actor.hpp>
#include <troupe/runtime/lanes/framing.hpp>
#include <troupe/runtime/messaging/envelope.hpp>

#include <caf/actor_system.hpp>
#include <caf/binary_deserializer.hpp>
#include <caf/binary_serializer.hpp>

#include <cmath>

namespace troupe {

struct envelope {
  std::string_view name;
  const google::protobuf::MessageLite* body = nullptr;  // If null, `bytes` has it.
  const char* bytes = nullptr;
  std::size_t size = 0;
};

// BASP writes with a binary_serializer, and reads with a binary_deserializer.
caf::error inspect(caf::serializer& sink, envelope& written) {
  auto& bytes = static_cast<caf::binary_serializer&>(sink);
  std::size_t name_size = written.name.size();
  std::ignore = bytes.begin_sequence(name_size);
  std::ignore = bytes.apply_raw(name_size, const_cast<char*>(written.name.data()));
  std::ignore = bytes.begin_sequence(written.size);
  const std::size_t start = bytes.write_pos();
  bytes.skip(written.size);
  char* const target = bytes.buf().data() + start;
  if (written.body != nullptr) {
    written.body->SerializeWithCachedSizesToArray(reinterpret_cast<std::uint8_t*>(target));
  } else {
    std::copy_n(written.bytes, written.size, target);
  }
  return caf::none;
}

caf::error inspect(caf::deserializer& /*source*/, envelope& /*read*/) {
  return caf::sec::unknown_type;  // An `opened_envelope` does it.
}

std::string to_string(const envelope& shown) {
  return std::string{shown.name};
}

namespace {

constexpr const char* envelope_name = "troupe";

/// After `load` it has the type and the value of the message in the envelope.
class opened_envelope final : public caf::type_erased_value {
public:
  opened_envelope(const codec_table& codecs, const arrival& current) : codecs_{codecs}, current_{current} {}

  caf::error load(caf::deserializer& source) override {
    auto& bytes = static_cast<caf::binary_deserializer&>(source);
    std::array<std::string_view, 2> name_and_body;
    for (std::string_view& part : name_and_body) {
      std::size_t size = 0;
      if (bytes.begin_sequence(size) || size > bytes.remaining()) {
        return caf::sec::end_of_stream;
      }
      part = {reinterpret_cast<const char*>(bytes.remainder().data()), size};
      bytes.skip(size);
    }
    // CAF would drop a message that fails here, and nobody would get an answer.
    result<caf::message> decoded =
        codecs_.decode(name_and_body[0], name_and_body[1], std::move(*current_.arrays));
    content_ = decoded                ? std::move(decoded).value()
               : current_.is_response ? caf::make_message(reject(decoded.failure()))
                                      : caf::make_message(undecodable{decoded.failure()});
    return caf::none;
  }

  void* get_mutable() override { return content_.get_mutable(0); }
  [[nodiscard]] caf::rtti_pair type() const override { return content_.type(0); }
  [[nodiscard]] const void* get() const override { return content_.get(0); }
  caf::error save(caf::serializer& sink) const override { return content_.save(0, sink); }
  [[nodiscard]] std::string stringify() const override { return content_.stringify(0); }
  [[nodiscard]] caf::type_erased_value_ptr copy() const override { return content_.copy(0); }

private:
  const codec_table& codecs_;
  const arrival& current_;
  caf::message content_;
};

/// Goes through the motions of CAF's serializer, and writes nothing.
class trial_serializer final : public caf::serializer {
public:
  using serializer::serializer;

  // NOLINTBEGIN(readability-named-parameter)
  caf::error begin_object(std::uint16_t&, std::string&) override { return {}; }
  caf::error end_object() override { return {}; }
  caf::error begin_sequence(std::size_t&) override { return {}; }
  caf::error end_sequence() override { return {}; }
  caf::error apply_raw(std::size_t, void*) override { return {}; }

private:
  caf::error apply_impl(std::int8_t&) override { return {}; }
  caf::error apply_impl(std::uint8_t&) override { return {}; }
  caf::error apply_impl(std::int16_t&) override { return {}; }
  caf::error apply_impl(std::uint16_t&) override { return {}; }
  caf::error apply_impl(std::int32_t&) override { return {}; }
  caf::error apply_impl(std::uint32_t&) override { return {}; }
  caf::error apply_impl(std::int64_t&) override { return {}; }
  caf::error apply_impl(std::uint64_t&) override { return {}; }
  caf::error apply_impl(std::string&) override { return {}; }
  caf::error apply_impl(std::u16string&) override { return {}; }
  caf::error apply_impl(std::u32string&) override { return {}; }
  // NOLINTEND(readability-named-parameter)
  caf::error apply_impl(float& value) override { return check(value); }
  caf::error apply_impl(double& value) override { return check(value); }
  caf::error apply_impl(long double& value) override { return refuse_number(static_cast<double>(value)); }

  template <class T>
  static caf::error check(T value) {
    return std::isnormal(value) || (value == 0 && !std::signbit(value)) ? caf::error{} : refuse_number(value);
  }

  static caf::error refuse_number(double value) {
    return reject(make_error(errc::invalid_argument,
                             "CAF's serializer would change the number {}; put it in a troupe::message",
                             value));
  }
};

}  // namespace

void register_envelope(caf::actor_system_config& config, const codec_table& codecs, const arrival& current) {
  config.type_names_by_rtti.emplace(typeid(envelope), envelope_name);
  config.value_factories_by_name.emplace(envelope_name, [&codecs, &current] {
    return caf::type_erased_value_ptr{std::make_unique<opened_envelope>(codecs, current)};
  });
}

caf::message make_envelope(const detail::message_codec& codec, const google::protobuf::MessageLite& body) {
  const std::size_t size = body.ByteSizeLong();
  check_message_size(size);
  if (codec.type == &typeid(message<proto::Foreign>)) {
    const auto& foreign = static_cast<const proto::Foreign&>(body);
    return caf::make_message(envelope{foreign.type(), nullptr, foreign.body().data(), foreign.body().size()});
  }
  return caf::make_message(envelope{codec.name, &body, nullptr, size});
}

void check_plain(caf::execution_unit& context, const caf::message& content) {
  const caf::uniform_type_info_map& types = context.system().types();
  for (std::size_t i = 0; i < content.size(); ++i) {
    if (types.portable_name(content.type(i)) == types.default_type_name()) {
      refuse(
          "a {} cannot travel: a troupe::message goes alone, to an actor whose interface this node has met, "
          "and "
          "another type needs troupe::add_message_type",
          detail::readable_name(*content.type(i).second));
    }
  }
  trial_serializer trial{&context};
  if (const caf::error failure = content.save(trial)) {
    throw from_caf(failure);
  }
}

}  // namespace troupe
