#pragma once

#include <gtest/gtest.h>

#include <Kokkos_Core.hpp>
#include <optional>

namespace kloss::test {

/// A stream that does not synchronise with the default one.
class Stream {
 public:
  Stream() {
    EXPECT_EQ(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), cudaSuccess);
    space_.emplace(stream_);
  }
  Stream(const Stream&) = delete;
  ~Stream() {
    space_.reset();
    cudaStreamDestroy(stream_);
  }

  const Kokkos::Cuda& space() const { return *space_; }

 private:
  cudaStream_t stream_{};
  std::optional<Kokkos::Cuda> space_;
};

/// Captures in the strictest mode, where any allocation or wait is an error.
class Graph {
 public:
  template <class Calls>
  Graph(const Stream& stream, Calls calls) : stream_(stream.space().cuda_stream()) {
    EXPECT_EQ(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), cudaSuccess);
    calls();
    EXPECT_EQ(cudaStreamEndCapture(stream_, &graph_), cudaSuccess);
    EXPECT_EQ(cudaGraphInstantiate(&instance_, graph_), cudaSuccess);
  }
  Graph(const Graph&) = delete;
  ~Graph() {
    cudaGraphExecDestroy(instance_);
    cudaGraphDestroy(graph_);
  }

  void launch_on(const Stream& stream) const {
    EXPECT_EQ(cudaGraphLaunch(instance_, stream.space().cuda_stream()), cudaSuccess);
  }

  void replay() const {
    EXPECT_EQ(cudaGraphLaunch(instance_, stream_), cudaSuccess);
    EXPECT_EQ(cudaStreamSynchronize(stream_), cudaSuccess);
  }

 private:
  cudaStream_t stream_;
  cudaGraph_t graph_{};
  cudaGraphExec_t instance_{};
};

}  // namespace kloss::test
