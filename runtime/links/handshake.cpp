#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/links/handshake.hpp>
#include <troupe/runtime/loop/future_state.hpp>

#include <openssl/crypto.h>
#include <openssl/hmac.h>

namespace troupe {

const tls_context& link_security::tls() {
  if (certificates_) {
    return *certificates_;
  }
  return keyed_ ? *keyed_ : keyed_.emplace(tls_context::keyed_by(secret()));
}

handshake::handshake(environment& home, link_role role, link_security& security, std::uint64_t ticket)
    : role_{role}, security_{security}, mine_{.ticket = ticket} {
  home.random_bytes(mine_.nonce);
}

void handshake::greet(const stream& connection) {
  mine_.terms = (security_.certificates() != nullptr ? has_certificates : 0) |
                (connection.stays_on_host() ? 0 : leaves_host) |
                (security_.allows_plain_text() ? allows_plain_text : 0);
  queue(std::as_bytes(std::span{&mine_, 1}));
  has_greeted_ = true;
}

handshake::proof handshake::proof_of(link_role prover) const {
  const bool dialled = role_ == link_role::dialler;
  std::string text = prover == link_role::dialler ? "dialler" : "acceptor";
  for (const greeting* part : {dialled ? &theirs_ : &mine_, dialled ? &mine_ : &theirs_}) {
    text.append(reinterpret_cast<const char*>(part), sizeof *part);
  }
  text.append(reinterpret_cast<const char*>(mark_.data()), mark_.size());
  proof digest{};
  if (HMAC(EVP_sha256(), security_.secret().data(), static_cast<int>(security_.secret().size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(),
           reinterpret_cast<unsigned char*>(digest.data()), nullptr) == nullptr) {
    fail(errc::system, "OpenSSL cannot compute HMAC-SHA256");
  }
  return digest;
}

void handshake::check_greeting(const stream& connection) {
  stage_ = stage::securing;
  if (theirs_.magic != mine_.magic) {
    refuse("the other end is not a Troupe node");
  }
  if (theirs_.version != mine_.version) {
    refuse("the other end speaks protocol version {}, and this one {}", theirs_.version, mine_.version);
  }
  if (role_ == link_role::dialler) {
    greet(connection);
  }
  const unsigned either = mine_.terms | theirs_.terms;
  const unsigned both = mine_.terms & theirs_.terms;
  const auto check_agreed = [&](unsigned term, const char* what, const char* how) {
    if (const bool mine = (mine_.terms & term) != 0; (either & ~both & term) != 0) {
      refuse("{} {}, and {} does not; give {} to all or to none", mine ? "this end" : "the other end", what,
             mine ? "the other" : "this one", how);
    }
  };
  check_agreed(has_certificates, "uses TLS certificates", "--tls or TROUPE_TLS");
  if ((either & leaves_host) != 0) {
    check_agreed(allows_plain_text, "asks for plain text", "--plain-text or TROUPE_PLAIN_TEXT");
  }
  encrypts_ =
      (both & has_certificates) != 0 || ((either & leaves_host) != 0 && (both & allows_plain_text) == 0);
}

bool handshake::secure(std::unique_ptr<stream>& connection) {
  if (encrypts_) {
    if (session_ == nullptr) {
      std::unique_ptr<tls_stream> wrapped = security_.tls().wrap(std::move(connection), role_);
      session_ = wrapped.get();
      connection = std::move(wrapped);
    }
    if (!session_->establish().value()) {
      return false;
    }
    mark_ = session_->mark();
  }
  stage_ = stage::proof;
  if (role_ == link_role::dialler) {
    queue(proof_of(role_));
  }
  return true;
}

void handshake::check_proof() {
  const proof expected = proof_of(role_ == link_role::dialler ? link_role::acceptor : link_role::dialler);
  if (CRYPTO_memcmp(expected.data(), their_proof_.data(), expected.size()) != 0) {
    refuse("the other end does not know the job's secret");
  }
  stage_ = stage::done;
  if (role_ == link_role::acceptor) {
    queue(proof_of(role_));
  }
}

bool handshake::exchange(std::unique_ptr<stream>& connection) {
  if (role_ == link_role::acceptor && !has_greeted_) {
    greet(*connection);
  }
  while (!output_.empty() || stage_ != stage::done) {
    if (!output_.empty()) {
      // If the stream has ended, reading finds that out, and may find a TLS alert that says why.
      const result<std::size_t> written = connection->write(output_);
      const std::size_t count = written ? written.value() : output_.size();
      if (count == 0) {
        return false;
      }
      output_.erase(output_.begin(), output_.begin() + static_cast<std::ptrdiff_t>(count));
    } else if (stage_ == stage::securing) {
      if (!secure(connection)) {
        return false;
      }
    } else {
      const std::span<std::byte> part = stage_ == stage::greeting
                                            ? std::as_writable_bytes(std::span{&theirs_, 1})
                                            : std::span<std::byte>{their_proof_};
      const std::size_t count = connection->read(part.subspan(received_)).value();
      if (count == 0) {
        return false;
      }
      received_ = (received_ + count) % part.size();
      if (received_ == 0) {
        stage_ == stage::greeting ? check_greeting(*connection) : check_proof();
      }
    }
  }
  return true;
}

result<bool> handshake::advance(std::unique_ptr<stream>& connection) {
  result<bool> outcome = detail::attempt([&] { return exchange(connection); });
  if (!outcome && outcome.failure().code() == errc::lost_peer && role_ == link_role::dialler &&
      (stage_ == stage::proof || (stage_ == stage::securing && security_.certificates() == nullptr))) {
    return error{errc::lost_peer,
                 "it hung up during authentication; unless it has died, check that both ends have the same "
                 "secret, in TROUPE_TOKEN, --token-file or troupe/token in the config folder"};
  }
  return outcome;
}

}  // namespace troupe
