#pragma once

#include <troupe/runtime/links/link.hpp>

#include <functional>
#include <variant>

namespace troupe {

class link_setup;

/// All that a link is made of.
struct link_parts {
  link_terms terms;
  std::unique_ptr<stream> connection;
  std::optional<shm_channel> shared;
  std::unique_ptr<stream> heartbeats;            ///< Null if the dialler has asked for none.
  std::vector<std::unique_ptr<stream>> stripes;  ///< Those of a `striped_stream` that follow `connection`.
};

/// Why a connection has not become a link.
struct setup_failure {
  error reason;
  bool was_greeted;  ///< The other end has sent at least the start of a handshake.
  bool was_authenticated;
  std::uint64_t linked_already = 0;  ///< The id of the other end, if that is the reason.
};

/// What a `link_setup` needs from its node.
class setup_owner {
public:
  virtual ~setup_owner() = default;

  /// Fills in what this node says of itself and its job.
  virtual void introduce(proto::Greeting::Hello& hello) = 0;

  /// Throws to turn the peer away.
  [[nodiscard]] virtual proto::Greeting::Welcome admit(const proto::Greeting::Hello& hello) = 0;
  virtual void on_welcome(const link_terms& terms, const proto::Greeting::Welcome& welcome) = 0;

  /// The authenticated connection that was made under that ticket. Throws if there is none.
  [[nodiscard]] virtual std::unique_ptr<stream> claim_parked(std::uint64_t ticket) = 0;

  /// A connection has proved the secret under that ticket. Returns whether it was a probe for an open link.
  virtual bool take_probe(std::uint64_t ticket) = 0;

  /// One of these two is a setup's last event. It may be destroyed in a later task.
  virtual void on_set_up(link_setup& done, link_parts parts) = 0;
  virtual void on_failed(link_setup& done, const setup_failure& failure) = 0;
};

/// A connection from its first byte until it is a link.
///
///     dialler:   authenticating, dialling_further, awaiting_welcome
///     acceptor:  authenticating, awaiting_hello, welcoming or refusing
///
/// A further connection, for heartbeats or as a stripe, has a setup of its own at the acceptor, which stays
/// `parked` until the hello on the first connection names its ticket. A later connection under the
/// heartbeats' ticket is a *probe*: it only shows both ends that they can reach each other.
class link_setup {
public:
  /// The time that a connection has for all of that, unless its dialler chooses another.
  static constexpr duration usual_limit = std::chrono::seconds{30};

  struct context {
    environment& loop;
    link_security& security;
    const job_settings& job;
    setup_owner& owner;
  };

  struct dial_options {
    std::string address;
    bool guest = false;
    bool heartbeats = false;  ///< Whether the link is to end when its peer falls silent.
    int stripes = 1;          ///< How many connections are to share its bytes.
    std::uint64_t probed_ticket = 0;
  };

  link_setup(const context& node, std::unique_ptr<stream> accepted);
  link_setup(const context& node, const dial_options& options);
  ~link_setup();

  link_setup(const link_setup&) = delete;
  link_setup& operator=(const link_setup&) = delete;

  /// Events may follow at once. It fails unless it has ended within `limit`.
  void start(std::optional<duration> limit);
  void fail(const error& reason, std::uint64_t linked_already = 0);

  [[nodiscard]] const link_terms& terms() const noexcept { return parts_.terms; }

  /// Whether it was accepted, and has yet to prove the secret.
  [[nodiscard]] bool is_stranger() const noexcept {
    return terms().role == link_role::acceptor && std::holds_alternative<authenticating>(state_);
  }

  /// Null unless it is parked under that ticket. Otherwise this ends it.
  [[nodiscard]] std::unique_ptr<stream> take_if_parked(std::uint64_t ticket);

private:
  struct authenticating {
    handshake proof;
  };
  struct dialling_further {
    std::vector<std::pair<handshake, std::unique_ptr<stream>*>> connections;
  };
  struct awaiting_welcome {
    std::optional<shm_offer> offer;
  };
  struct parked {
    std::uint64_t ticket;
  };
  struct awaiting_hello {};
  struct welcoming {};  // Until the answer has been written.
  struct refusing {};   // Until the dialler has read why, and hangs up.
  struct ended {};

  void count_down(duration beat, int beats);
  void advance();

  // Each does what it can, and returns whether the state has changed. That destroys the argument.
  bool step(authenticating& state);
  bool step(dialling_further& state);
  bool step(awaiting_welcome& state);
  bool step(awaiting_hello& state);
  bool step(welcoming& state);
  bool step(refusing& state);
  static bool step(parked& /*state*/) { return false; }
  static bool step(ended& /*state*/) { return false; }

  void dial_further();
  void say_hello();
  [[nodiscard]] proto::Greeting answer(const proto::Greeting::Hello& hello);
  [[nodiscard]] bool may_share_memory() const;
  void succeed();
  void end();

  void queue(const proto::Greeting& greeting);
  bool flush();

  /// Reads not a byte too many, since frames may follow.
  [[nodiscard]] std::optional<proto::Greeting> receive();

  context node_;
  dial_options wanted_;
  link_parts parts_;
  std::vector<std::uint64_t> stripe_tickets_;
  std::variant<ended, authenticating, dialling_further, awaiting_welcome, parked, awaiting_hello, welcoming,
               refusing>
      state_;
  std::optional<event_loop::timer> deadline_;
  std::string unsent_;
  std::string received_;
};

}  // namespace troupe
