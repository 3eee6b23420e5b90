#include "machine.hpp"

#include <Kokkos_Core.hpp>
#include <chrono>
#include <cstring>
#include <sstream>

namespace kloss::perf {
namespace {

template <class Use>
auto with_element(Type type, Use use) {
  if (type == Type::bfloat16) return use(bfloat16{});
  if (type == Type::float16) return use(float16{});
  return type == Type::int64 ? use(std::int64_t{}) : use(float{});
}

std::size_t size_of(Type type) {
  return with_element(type, [](auto element) { return sizeof element; });
}

template <class T>
struct Randomise {
  T* values;
  std::uint64_t seed;
  float spread;

  KOKKOS_FUNCTION void operator()(std::int64_t index) const {
    // SplitMix64's finaliser.
    std::uint64_t bits = (seed << 40) + index * 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    bits ^= bits >> 31;
    if constexpr (std::is_integral_v<T>) {
      values[index] = static_cast<T>(bits % static_cast<std::uint64_t>(spread));
    } else {
      float sum = 0;
      for (int i = 0; i < 4; ++i) sum += static_cast<float>((bits >> (16 * i)) & 0xffff) / 0xffff;
      values[index] = T((sum - 2) * 1.732F * spread);
    }
  }
};

template <class Space>
std::vector<double> time_steps(const Space& space, const std::vector<Step>& steps) {
  std::vector<double> seconds;
  for (const Step& step : steps) {
    const auto start = std::chrono::steady_clock::now();
    step();
    space.fence();
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return seconds;
}

#ifdef KOKKOS_ENABLE_CUDA
std::vector<double> time_steps(const Kokkos::Cuda& space, const std::vector<Step>& steps) {
  const auto check = [](cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  };
  std::vector<cudaEvent_t> marks(steps.size() + 1);
  for (cudaEvent_t& mark : marks) check(cudaEventCreate(&mark));
  for (std::size_t i = 0; i < marks.size(); ++i) {
    check(cudaEventRecord(marks[i], space.cuda_stream()));
    if (i < steps.size()) steps[i]();
  }
  check(cudaEventSynchronize(marks.back()));
  std::vector<double> seconds;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, marks[i], marks[i + 1]));
    seconds.push_back(milliseconds / 1e3);
  }
  for (cudaEvent_t mark : marks) check(cudaEventDestroy(mark));
  return seconds;
}
#endif

template <class Space>
class KokkosMachine final : public Machine {
 public:
  Memory memory() const override { return on_host ? Memory::host : Memory::device; }

  Context context(const ContextOptions& options) const override { return Context(space_, options); }

  Buffer allocate(Type type, const std::vector<std::int64_t>& shape) const override {
    const std::int64_t columns = shape.size() > 1 ? shape[1] : 1;
    Buffer buffer{{nullptr,
                   type,
                   memory(),
                   static_cast<int>(shape.size()),
                   {shape.empty() ? 1 : shape[0], columns},
                   {columns, 1}}};
    const auto owner = std::make_shared<Span<char>>("perf::buffer", buffer.bytes());
    buffer.array.data = owner->data();
    buffer.owner = owner;
    return buffer;
  }

  void randomise(const Buffer& buffer, std::uint64_t seed, float spread) const override {
    with_element(buffer.array.type, [&]<class T>(T) {
      const Kokkos::RangePolicy<Space, Kokkos::IndexType<std::int64_t>> all(
          space_, 0, buffer.bytes() / sizeof(T));
      Kokkos::parallel_for("perf::randomise", all,
                           Randomise<T>{static_cast<T*>(buffer.array.data), seed, spread});
    });
  }

  void copy(const Buffer& target, const Buffer& source) const override {
    auto* const to = static_cast<char*>(target.array.data);
    auto* const from = static_cast<char*>(source.array.data);
    const std::size_t bytes = source.bytes();
    if constexpr (on_host) {
      const int threads = space_.concurrency();
      Kokkos::parallel_for(
          "perf::copy", Kokkos::RangePolicy<Space>(space_, 0, threads), [=](int i) {
            const std::size_t first = bytes * i / threads;
            std::memcpy(to + first, from + first, bytes * (i + 1) / threads - first);
          });
    } else {
      Kokkos::deep_copy(space_, Span<char>(to, bytes), Span<char>(from, bytes));
    }
  }

  std::vector<double> read(const Buffer& buffer, std::int64_t first,
                           std::int64_t count) const override {
    return with_element(buffer.array.type, [&]<class T>(T) {
      std::vector<T> stored(count);
      const std::size_t bytes = count * sizeof(T);
      Kokkos::deep_copy(
          Kokkos::View<char*, Kokkos::HostSpace>(reinterpret_cast<char*>(stored.data()), bytes),
          Span<char>(static_cast<char*>(buffer.array.data) + first * sizeof(T), bytes));
      std::vector<double> values(count);
      for (std::int64_t i = 0; i < count; ++i) {
        values[i] = static_cast<double>(
            static_cast<std::conditional_t<sizeof(T) == 2, float, T>>(stored[i]));
      }
      return values;
    });
  }

  std::vector<double> time(const std::vector<Step>& steps) const override {
    return time_steps(space_, steps);
  }

 private:
  static constexpr bool on_host = std::is_same_v<Space, Kokkos::DefaultHostExecutionSpace>;
  template <class T>
  using Span = Kokkos::View<T*, typename Space::memory_space>;

  Space space_;
};

}  // namespace

std::size_t Buffer::bytes() const {
  return array.extent[0] * array.extent[1] * size_of(array.type);
}

int with_machine(bool host, const std::function<int(const Machine&)>& use) {
  int no_arguments = 0;
  const Kokkos::ScopeGuard kokkos(no_arguments, nullptr);
  if (host) return use(KokkosMachine<Kokkos::DefaultHostExecutionSpace>());
  return use(KokkosMachine<Kokkos::DefaultExecutionSpace>());
}

std::string kokkos_configuration() { return KLOSS_KOKKOS_CONFIGURATION; }

}  // namespace kloss::perf
