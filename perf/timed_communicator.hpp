#pragma once

#include "machine.hpp"

namespace kloss::perf {

/// Passes collectives on. While `timing`, it marks the start and the end of each.
class TimedCommunicator final : public Communicator {
 public:
  TimedCommunicator(Communicator& inner, const Machine& machine)
      : inner_(inner), machine_(machine) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }

  void all_gather(const Queue& queue, void* parts, std::size_t bytes) override {
    mark();
    inner_.all_gather(queue, parts, bytes);
    mark();
  }

  void all_reduce(const Queue& queue, float* values, std::size_t count) override {
    mark();
    inner_.all_reduce(queue, values, count);
    mark();
  }

  bool timing = false;

 private:
  void mark() const {
    if (timing && size() > 1) machine_.mark();
  }

  Communicator& inner_;
  const Machine& machine_;
};

}  // namespace kloss::perf
