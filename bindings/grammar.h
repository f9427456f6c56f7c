#pragma once

// A grammar that llguidance has compiled, as the engine's constraint. It calls the C functions of
// the library that Python has loaded, so the engine's thread never waits for the GIL.

#include <dlfcn.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "memory_watch.h"
#include "tokenmill/error.h"
#include "tokenmill/request.h"
#include "unique_items.h"

namespace tokenmill::bindings {

class Grammar final : public Constraint {
 public:
  // `library` is a handle from dlopen. Takes over `matcher`, which llg_new_matcher has made.
  Grammar(void* library, void* matcher) : calls_(library), matcher_(matcher, calls_.free) {}

  // An independent copy in the same state.
  std::unique_ptr<Constraint> clone() const override {
    return std::make_unique<Grammar>(*this,
                                     watch_->run([&] { return calls_.clone(matcher_.get()); }));
  }
  Grammar(const Grammar& like, void* matcher)
      : calls_(like.calls_),
        matcher_(matcher, calls_.free),
        unique_(like.unique_),
        watch_(like.watch_) {}

  void keep_unique(UniqueItems unique) { unique_ = std::move(unique); }

  void allow(std::span<std::uint32_t> mask) override {
    check(watch_->run([&] { return calls_.mask(matcher_.get(), mask.data(), mask.size_bytes()); }));
    if (!unique_) return;
    unique_->forbid_repeats(mask, [&](std::span<const std::uint32_t> tokens) {
      const std::int32_t valid = calls_.validate(matcher_.get(), tokens.data(), tokens.size());
      return valid == std::ssize(tokens);
    });
  }
  void advance(Token token) override {
    const auto id = static_cast<std::uint32_t>(token);
    check(watch_->run([&] { return calls_.consume(matcher_.get(), id); }));
    if (unique_) unique_->advance(token);
  }
  void roll_back(int count) override {
    check(calls_.roll_back(matcher_.get(), static_cast<std::size_t>(count)));
    if (unique_) unique_->roll_back(count);
  }
  bool is_independent() const override { return true; }  // llg_clone_matcher copies deeply

 private:
  struct Calls {
    explicit Calls(void* library) {
      find(library, "llg_clone_matcher", clone);
      find(library, "llg_free_matcher", free);
      find(library, "llg_matcher_compute_mask_into", mask);
      find(library, "llg_matcher_consume_token", consume);
      find(library, "llg_matcher_rollback", roll_back);
      find(library, "llg_matcher_validate_tokens", validate);
      find(library, "llg_matcher_get_error", error);
    }

    template <class Function>
    static void find(void* library, const char* name, Function*& function) {
      function = reinterpret_cast<Function*>(dlsym(library, name));
      if (function == nullptr) throw Error(std::string("this llguidance lacks ") + name);
    }

    void* (*clone)(const void*) = nullptr;
    void (*free)(void*) = nullptr;
    std::int32_t (*mask)(void*, std::uint32_t*, std::size_t) = nullptr;
    std::int32_t (*consume)(void*, std::uint32_t) = nullptr;
    std::int32_t (*roll_back)(void*, std::size_t) = nullptr;
    std::int32_t (*validate)(void*, const std::uint32_t*, std::size_t) = nullptr;
    const char* (*error)(void*) = nullptr;
  };

  void check(std::int32_t status) const {
    if (status == 0) return;
    const char* reason = calls_.error(matcher_.get());
    const std::string message = reason != nullptr ? reason : "llguidance gave no reason";
    throw Error(message.substr(0, message.find('\n')));  // The rest is for its developers.
  }

  Calls calls_;
  std::unique_ptr<void, void (*)(void*)> matcher_;
  std::optional<UniqueItems> unique_;
  std::shared_ptr<MemoryWatch> watch_ = std::make_shared<MemoryWatch>();  // shared with its copies
};

}  // namespace tokenmill::bindings
