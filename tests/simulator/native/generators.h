// A generator's state is a seed and an offset, as in CUDA. Each random kernel seeds a CPU generator from the two.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "guard.h"

namespace sim {

struct Generator final : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  };

  std::shared_ptr<State> state;
  bool is_default;

  explicit Generator(int device, std::shared_ptr<State> state = std::make_shared<State>(), bool is_default = false)
      : GeneratorImpl({SIM, c10::DeviceIndex(device)}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state(state),
        is_default(is_default) {}

  // After any such change to a default generator, cuDNN would rebuild its RNN dropout state.
  void reseed(State next, const char* name) {
    TORCH_CHECK(next.offset % 4 == 0, "offset must be a multiple of 4");
    *state = next;
    Lock lock(mutex);
    if (is_default) note(RESEED, device_.index(), 0, name);
  }

  void set_current_seed(uint64_t seed) override { reseed({seed, 0}, "manual_seed"); }
  void set_offset(uint64_t offset) override { reseed({state->seed, offset}, "set_offset"); }
  uint64_t get_offset() const override { return state->offset; }
  uint64_t current_seed() const override { return state->seed; }
  uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom(true)), state->seed; }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    State next;
    memcpy(&next, bytes.data(), sizeof next);
    reseed(next, "set_state");
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({int64_t(sizeof(State))}, at::kByte);
    memcpy(bytes.mutable_data_ptr(), state.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }

  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override { state = of(other.get()).state; }
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(device_.index(), state);
  }
  GeneratorImpl* clone_impl() const override { return new Generator(device_.index(), std::make_shared<State>(*state)); }

  at::Generator for_next_kernel() {
    std::lock_guard lock(mutex_);
    uint64_t mixed = state->seed * 0x9E3779B97F4A7C15 + (state->offset += 4);
    for (int round = 0; round < 3; ++round) mixed = (mixed ^ mixed >> 31) * 0xD6E8FEB86659FD93;
    return at::detail::createCPUGenerator(mixed >> 32);
  }

  static Generator& of(GeneratorImpl* generator) {
    auto type = generator->device().type();
    TORCH_CHECK(type == SIM, "Expected a 'sim' device type for generator but found '", type, "'");
    return *static_cast<Generator*>(generator);
  }
};

inline const at::Generator& default_generator(int device) {
  static auto& all = *[] {
    auto* made = new std::vector<at::Generator>;
    for (int index = 0; index < MOST_DEVICES; ++index) {
      made->push_back(at::make_generator<Generator>(index, std::make_shared<Generator::State>(), true));
    }
    return made;
  }();
  return all[device];
}

}  // namespace sim
