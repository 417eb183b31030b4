#pragma once

// Typed interfaces of actors. CAF spells these differently from release to release; this is the one place
// that spells them.

#include <troupe/messages/error.hpp>
#include <troupe/messages/message.hpp>

#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/make_message.hpp>
#include <caf/replies_to.hpp>
#include <caf/result.hpp>
#include <caf/typed_actor.hpp>
#include <caf/typed_behavior.hpp>
#include <google/protobuf/message_lite.h>

#include <span>
#include <string>
#include <string_view>
#include <typeinfo>
#include <vector>

/// CAF's serializer never sees a message itself, but an envelope with its bytes.
template <class Body>
struct caf::allowed_unsafe_message_type<troupe::message<Body>> : std::true_type {};

namespace troupe {
namespace detail {

/// `message<Body>`, or void.
template <class Body>
using message_or_void = std::conditional_t<std::is_void_v<Body>, void, message<Body>>;

template <class Request, class Reply>
struct signature {
  // These make `message` check its body.
  static_assert(std::is_aggregate_v<message<Request>>);
  static_assert(std::is_aggregate_v<message<std::conditional_t<std::is_void_v<Reply>, Request, Reply>>>);
  using type = typename caf::replies_to<message<Request>>::template with<message_or_void<Reply>>;
};

}  // namespace detail

/// One line of an interface: the actor takes `message<Request>`, and answers with `message<Reply>`, or with a
/// bare acknowledgement if `Reply` is void.
template <class Request, class Reply = void>
using takes = typename detail::signature<Request, Reply>::type;

/// An interface, and a handle to any actor that has it: `actor<takes<Add, Total>, takes<Reset>>`. A handle
/// works the same whether its actor is in this process or another, and belongs to the node that made it.
/// `address_of` gives the form in which it travels.
template <class... Signatures>
using actor = caf::typed_actor<Signatures...>;

/// The return type of a handler that may also return `reject(...)` or `later<Reply>`.
template <class Reply = void>
using answer = caf::result<detail::message_or_void<Reply>>;

/// What a handler returns after it has made a `deferred`.
template <class Reply = void>
inline constexpr caf::delegated<detail::message_or_void<Reply>> later{};

/// Answers a call with an error, and lets the actor go on. Throwing would fail the actor as well.
[[nodiscard]] caf::error reject(const error& failure);

/// For a plain CAF actor: the error of a request, or the reason in a down or exit message, with its text.
[[nodiscard]] error from_caf(const caf::error& failure);

namespace detail {

/// A message seen without its type.
struct open_message {
  const google::protobuf::MessageLite* body = nullptr;
  std::span<const array> arrays;
};

/// Moves one type of message in and out of CAF's container.
struct message_codec {
  std::string name;
  const std::type_info* type;
  open_message (*open)(const caf::type_erased_tuple&);
  caf::message (*decode)(std::string_view body, std::vector<array> arrays);  ///< Empty if it does not parse.
  bool is_built_in = name.starts_with("troupe.proto.");
};

template <class Body>
const message_codec& codec_of() {
  static const message_codec codec{Body::default_instance().GetTypeName(), &typeid(message<Body>),
                                   [](const caf::type_erased_tuple& content) {
                                     const auto& held = content.get_as<message<Body>>(0);
                                     return open_message{&held.body, held.arrays};
                                   },
                                   [](std::string_view body, std::vector<array> arrays) {
                                     message<Body> decoded{{}, std::move(arrays)};
                                     const bool parsed = decoded.body.ParseFromArray(
                                         body.data(), static_cast<int>(body.size()));
                                     return parsed ? caf::make_message(std::move(decoded)) : caf::message{};
                                   }};
  return codec;
}

using codec_list = std::vector<const message_codec*>;

struct call_type {
  const message_codec* request;
  const message_codec* reply;  ///< Null for void.
};

template <class Message>
struct body_of : std::type_identity<void> {};

template <class Body>
struct body_of<message<Body>> : std::type_identity<Body> {};

template <class Signature>
struct signature_parts {
  static_assert(sizeof(Signature*) == 0,
                "this type cannot travel: write each line of an interface as troupe::takes<Request, Reply>");
};

template <class Request, class Reply>
struct signature_parts<caf::typed_mpi<caf::detail::type_list<message<Request>>, caf::output_tuple<Reply>>> {
  using request = Request;
  using reply = typename body_of<Reply>::type;

  static std::type_identity<reply> reply_to(const Request*);

  static void list(codec_list& codecs) {
    codecs.push_back(&codec_of<Request>());
    if constexpr (!std::is_void_v<reply>) {
      codecs.push_back(&codec_of<reply>());
    }
  }
};

template <class Interface>
struct interface_parts;

template <class... Signatures>
struct interface_parts<actor<Signatures...>> : signature_parts<Signatures>... {
  using signature_parts<Signatures>::reply_to...;

  template <class Request>
  using reply_body = typename decltype(interface_parts::reply_to(std::declval<const Request*>()))::type;

  static codec_list codecs() {
    codec_list all;
    (signature_parts<Signatures>::list(all), ...);
    return all;
  }
};

}  // namespace detail

/// Whether `Interface` has a line for `message<Request>`.
template <class Interface, class Request>
concept accepts = requires(const Request* request) { detail::interface_parts<Interface>::reply_to(request); };

/// What `Interface` answers `message<Request>` with: a message, or void.
template <class Interface, class Request>
  requires accepts<Interface, Request>
using reply_of =
    detail::message_or_void<typename detail::interface_parts<Interface>::template reply_body<Request>>;

}  // namespace troupe
