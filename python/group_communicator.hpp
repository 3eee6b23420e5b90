// A torch.distributed group as the library's communicator.
#pragma once

#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "kloss/communicator.hpp"

namespace kloss::python {

/// Hands each collective, as a tensor, to an object of kloss._distributed.groups.
class GroupCommunicator final : public Communicator {
 public:
  GroupCommunicator(nanobind::object ranks, int device)
      : ranks_(std::move(ranks)),
        device_(device),
        rank_(nanobind::cast<int>(ranks_.attr("rank"))),
        size_(nanobind::cast<int>(ranks_.attr("size"))) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void all_gather(const Queue& /*queue*/, void* parts, std::size_t bytes) override {
    hand_over("all_gather", static_cast<std::uint8_t*>(parts), bytes * size_);
  }

  void all_reduce(const Queue& queue, float* values, std::size_t count) override {
    if (count > 0)
      hand_over("all_reduce", values, count, reinterpret_cast<std::uintptr_t>(queue.stream()));
  }

 private:
  template <class T>
  void hand_over(const char* collective, T* values, std::size_t count, auto... more) const {
    const nanobind::gil_scoped_acquire python;
    nanobind::ndarray<nanobind::pytorch, T> tensor(
        values, {count}, nanobind::handle(), {}, nanobind::dtype<T>(),
        device_ < 0 ? nanobind::device::cpu::value : nanobind::device::cuda::value,
        std::max(device_, 0));
    ranks_.attr(collective)(tensor.cast(nanobind::rv_policy::reference), more...);
  }

  nanobind::object ranks_;
  int device_;
  int rank_;
  int size_;
};

}  // namespace kloss::python
