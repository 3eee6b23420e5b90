#include "support/guarded_array.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "support/machine.hpp"

namespace kloss::test {
namespace {

constexpr char sentinel = 0x7f;
constexpr std::size_t guard_bytes = 256;

template <class Use>
auto with_element(Type type, Use use) {
  switch (type) {
    case Type::float32: return use(float{});
    case Type::bfloat16: return use(bfloat16{});
    case Type::float16: return use(float16{});
    case Type::float64: return use(double{});
    case Type::int32: return use(std::int32_t{});
    case Type::int64: return use(std::int64_t{});
    default: return use(std::uint8_t{});
  }
}

std::size_t size_of(Type type) {
  return with_element(type, [](auto element) { return sizeof element; });
}

/// The built-in type that `T` converts to and from.
template <class T>
using Plain = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

}  // namespace

reference::Format format_of(Type type) {
  if (type == Type::bfloat16) return reference::Format::bfloat16;
  return type == Type::float16 ? reference::Format::float16 : reference::Format::float32;
}

GuardedArray::GuardedArray(Memory memory, Type type, const std::vector<std::size_t>& shape,
                           const std::vector<double>& values, const Placement& placement) {
  const auto rows = static_cast<std::int64_t>(shape.empty() ? 1 : shape[0]);
  const auto columns = static_cast<std::int64_t>(shape.size() < 2 ? 1 : shape[1]);
  array_ = {nullptr,         type,
            memory,          static_cast<int>(shape.size()),
            {rows, columns}, {columns + placement.gap, 1}};
  count_ = rows * columns;
  first_ = guard_bytes + placement.offset * size_of(type);
  const std::size_t end = count_ == 0 ? first_ : byte_of(count_ - 1) + size_of(type);
  initial_.assign(end + (placement.guard_end ? guard_bytes : 0), sentinel);

  with_element(type, [&]<class T>(T) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const T element(static_cast<Plain<T>>(values[i]));
      std::memcpy(&initial_.at(byte_of(i)), &element, sizeof element);
    }
  });
  memory_ = allocate(memory, initial_.size());
  upload(memory, memory_.get(), initial_.data(), initial_.size());
  array_.data = memory_.get() + first_;
}

std::size_t GuardedArray::byte_of(std::size_t index) const {
  const auto columns = static_cast<std::size_t>(array_.extent[1]);
  return first_ + (index / columns * array_.stride[0] + index % columns) * size_of(array_.type);
}

std::vector<char> GuardedArray::current() const {
  std::vector<char> bytes(initial_.size());
  if (memory_) download(array_.memory, bytes.data(), memory_.get(), bytes.size());
  return bytes;
}

std::vector<double> GuardedArray::read() const {
  std::vector<char> bytes = current();
  std::vector<double> values(count_);
  with_element(array_.type, [&]<class T>(T element) {
    for (std::size_t i = 0; i < count_; ++i) {
      char* const source = &bytes[byte_of(i)];
      std::memcpy(&element, source, sizeof element);
      std::memset(source, sentinel, sizeof element);
      values[i] = static_cast<double>(static_cast<Plain<T>>(element));
    }
  });
  const auto stray = std::find_if(bytes.begin(), bytes.end(), [](char b) { return b != sentinel; });
  EXPECT_TRUE(stray == bytes.end())
      << "a stray write at byte " << stray - bytes.begin() - static_cast<std::ptrdiff_t>(first_);
  return values;
}

}  // namespace kloss::test
