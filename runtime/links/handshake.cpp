#include <troupe/messages/fail.hpp>
#include <troupe/runtime/future_state.hpp>
#include <troupe/runtime/links/handshake.hpp>

#include <openssl/crypto.h>
#include <openssl/hmac.h>

namespace troupe {

handshake::handshake(environment& home, link_role role, std::string secret, std::uint64_t ticket)
    : role_{role}, secret_{std::move(secret)}, mine_{.ticket = ticket} {
  home.random_bytes(mine_.nonce);
  if (role_ == link_role::acceptor) {
    queue(std::as_bytes(std::span{&mine_, 1}));
  }
}

handshake::proof handshake::proof_of(link_role prover) const {
  const bool dialled = role_ == link_role::dialler;
  std::string text = prover == link_role::dialler ? "dialler" : "acceptor";
  for (const greeting* part : {dialled ? &theirs_ : &mine_, dialled ? &mine_ : &theirs_}) {
    text.append(reinterpret_cast<const char*>(part), sizeof *part);
  }
  proof digest{};
  if (HMAC(EVP_sha256(), secret_.data(), static_cast<int>(secret_.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(),
           reinterpret_cast<unsigned char*>(digest.data()), nullptr) == nullptr) {
    fail(errc::system, "OpenSSL cannot compute HMAC-SHA256");
  }
  return digest;
}

void handshake::finish_stage() {
  received_ = 0;
  if (stage_ == stage::greeting) {
    stage_ = stage::proof;
    if (theirs_.magic != mine_.magic) {
      refuse("the other end is not a Troupe node");
    }
    if (theirs_.version != mine_.version) {
      refuse("the other end speaks protocol version {}, and this one {}", theirs_.version, mine_.version);
    }
    if (role_ == link_role::dialler) {
      queue(std::as_bytes(std::span{&mine_, 1}));
      queue(proof_of(role_));
    }
    return;
  }
  const proof expected = proof_of(role_ == link_role::dialler ? link_role::acceptor : link_role::dialler);
  if (CRYPTO_memcmp(expected.data(), their_proof_.data(), expected.size()) != 0) {
    refuse("the other end does not know the job's secret");
  }
  stage_ = stage::done;
  if (role_ == link_role::acceptor) {
    queue(proof_of(role_));
  }
}

bool handshake::exchange(stream& connection) {
  while (!output_.empty() || stage_ != stage::done) {
    if (!output_.empty()) {
      const std::size_t count = connection.write(output_).value();
      if (count == 0) {
        return false;
      }
      output_.erase(output_.begin(), output_.begin() + static_cast<std::ptrdiff_t>(count));
      continue;
    }
    const std::span<std::byte> part = stage_ == stage::greeting
                                          ? std::as_writable_bytes(std::span{&theirs_, 1})
                                          : std::span<std::byte>{their_proof_};
    const std::size_t count = connection.read(part.subspan(received_)).value();
    if (count == 0) {
      return false;
    }
    received_ += count;
    if (received_ == part.size()) {
      finish_stage();
    }
  }
  return true;
}

result<bool> handshake::advance(stream& connection) {
  result<bool> outcome = detail::attempt([&] { return exchange(connection); });
  if (!outcome && outcome.failure().code() == errc::lost_peer && role_ == link_role::dialler && greeted()) {
    return error{errc::lost_peer,
                 "it hung up during authentication; check that TROUPE_TOKEN is the job's secret"};
  }
  return outcome;
}

}  // namespace troupe
