// How the ranks of a sharded vocabulary talk. kloss/mpi.hpp and kloss/nccl.hpp implement it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kloss/array.hpp"

namespace kloss {

/// A context's execution space instance, as a transport sees it.
class Queue {
 public:
  virtual ~Queue() = default;

  /// Where the buffers of a collective are: `host` or `device`.
  virtual Memory memory() const = 0;
  /// The cudaStream_t, or null if the execution space is not CUDA.
  virtual void* stream() const = 0;

  /// These wait for all queued work, and for their own copy. During graph capture they throw.
  virtual void wait() const = 0;
  virtual void copy_to_host(void* target, const void* source, std::size_t bytes) const = 0;
  virtual void copy_from_host(void* target, const void* source, std::size_t bytes) const = 0;
};

/// A collective takes effect after the work already on `queue`, and before any that follows.
/// It reports a failure by throwing.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// `parts` holds size() parts of `bytes` each, a multiple of 8, in rank order. This rank's part
  /// is filled in already, and the call fills in the others.
  virtual void all_gather(const Queue& queue, void* parts, std::size_t bytes) = 0;
  /// Replaces each value by its sum over the ranks.
  virtual void all_reduce(const Queue& queue, float* values, std::size_t count) = 0;
};

/// The columns [start, start + width) that this rank holds, padding included. The ranks' ranges,
/// in any order, must follow one another from 0. The communicator must outlive the context.
struct Shard {
  Communicator* communicator = nullptr;
  std::int64_t start = 0;
  std::int64_t width = 0;
  /// Ranks whose calls differ are refused in any case. This also names the first difference, and
  /// makes an argument error on one rank an error on all. It takes a collective before each call,
  /// and waits for the device.
  bool check_calls = false;
};

}  // namespace kloss
