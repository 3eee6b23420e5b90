#include "machine.hpp"

#include <Kokkos_Core.hpp>
#include <cstring>

#include "instruments.hpp"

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
    std::uint64_t bits = seed * 0xd1342543de82ef95 + index * 0x9e3779b97f4a7c15;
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

template <class T>
struct Transfer {
  using Plain = std::conditional_t<sizeof(T) == 2, float, T>;

  T* first;
  std::int64_t columns;
  std::int64_t pitch;
  double* values;
  bool reads;

  KOKKOS_FUNCTION void operator()(std::int64_t index) const {
    T& element = first[index / columns * pitch + index % columns];
    if (reads) {
      values[index] = static_cast<double>(static_cast<Plain>(element));
    } else {
      element = T(static_cast<Plain>(values[index]));
    }
  }
};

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
      Kokkos::parallel_for("perf::randomise", range(buffer.bytes() / sizeof(T)),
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

  void multiply(const char* transposes, const Buffer& left, const Buffer& right,
                const Buffer& result, bool tf32) const override {
    instruments_.multiply(transposes, left.array, right.array, result.array, tf32);
  }

  std::vector<double> read(const Output& part) const override {
    std::vector<double> values(part.extent[0] * part.extent[1]);
    transfer(part, values, true);
    return values;
  }

  void write(const Output& part, const std::vector<double>& values) const override {
    std::vector<double> copied = values;
    transfer(part, copied, false);
  }

  void mark() const override { instruments_.mark(); }
  std::vector<double> laps() const override { return instruments_.laps(); }
  Step record(const Step& step) const override { return instruments_.record(step); }

 private:
  static constexpr bool on_host = std::is_same_v<Space, Kokkos::DefaultHostExecutionSpace>;
  template <class T>
  using Span = Kokkos::View<T*, typename Space::memory_space>;

  auto range(std::int64_t count) const {
    return Kokkos::RangePolicy<Space, Kokkos::IndexType<std::int64_t>>(space_, 0, count);
  }

  void transfer(const Output& part, std::vector<double>& values, bool reads) const {
    const Kokkos::View<double*, Kokkos::HostSpace> host(values.data(), values.size());
    const Span<double> staged("perf::staged", values.size());
    Kokkos::deep_copy(staged, host);
    with_element(part.type, [&]<class T>(T) {
      Kokkos::parallel_for("perf::transfer", range(values.size()),
                           Transfer<T>{static_cast<T*>(part.data), part.extent[1], part.stride[0],
                                       staged.data(), reads});
    });
    Kokkos::deep_copy(host, staged);
  }

  Space space_;
  mutable Instruments<Space> instruments_{space_};
};

}  // namespace

std::size_t Buffer::bytes() const {
  return array.extent[0] * array.extent[1] * size_of(array.type);
}

Output Buffer::part(std::int64_t row, std::int64_t rows, std::int64_t column,
                    std::int64_t columns) const {
  Output result = array;
  result.data =
      static_cast<char*>(array.data) + (row * array.stride[0] + column) * size_of(array.type);
  result.extent = {rows, columns};
  return result;
}

int with_machine(bool host, const std::function<int(const Machine&)>& use) {
  int no_arguments = 0;
  const Kokkos::ScopeGuard kokkos(no_arguments, nullptr);
  if (host) return use(KokkosMachine<Kokkos::DefaultHostExecutionSpace>());
  return use(KokkosMachine<Kokkos::DefaultExecutionSpace>());
}

}  // namespace kloss::perf
