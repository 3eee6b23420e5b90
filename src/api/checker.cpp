#include "api/checker.hpp"

#include <algorithm>

namespace kloss::detail {
namespace {

/// The bytes of an array: `count` runs of `length`, `pitch` apart.
struct Footprint {
  std::intptr_t first;
  std::int64_t count;
  std::int64_t length;
  std::int64_t pitch;

  explicit Footprint(const Input& array)
      : first(reinterpret_cast<std::intptr_t>(array.data)),
        count(array.rank > 0 ? array.extent[0] : 1),
        length((array.rank > 1 ? array.extent[1] : 1) * size_of(array.type)),
        pitch(count > 1 ? array.stride[0] * size_of(array.type) : length) {}

  bool empty() const { return count == 0 || length == 0; }
  std::intptr_t end() const { return first + (count - 1) * pitch + length; }
};

/// Exact for a single run and for equal pitches, such as two ranges of one buffer's columns.
/// Otherwise it errs towards overlap.
bool overlap(const Footprint& a, const Footprint& b) {
  if (a.empty() || b.empty() || a.end() <= b.first || b.end() <= a.first) return false;
  const std::int64_t pitch = a.count > 1 ? a.pitch : b.pitch;
  if (pitch == 0 || (a.count > 1 && b.count > 1 && a.pitch != b.pitch)) return true;
  const std::int64_t phase = ((b.first - a.first) % pitch + pitch) % pitch;
  return phase < a.length || phase + b.length > pitch;
}

const char* name_of(Memory memory) { return memory == Memory::host ? "host" : "device"; }

}  // namespace

std::ostream& operator<<(std::ostream& stream, Type type) {
  switch (type) {
    case Type::float32: return stream << "float32";
    case Type::bfloat16: return stream << "bfloat16";
    case Type::float16: return stream << "float16";
    case Type::float64: return stream << "float64";
    case Type::int32: return stream << "int32";
    case Type::int64: return stream << "int64";
    case Type::boolean: return stream << "bool";
  }
  return stream << "type number " << static_cast<int>(type);
}

Matrix Checker::matrix(const Argument& argument, Types types) {
  const Input& array = argument.array;
  if (!array) refuse(argument.name, " is missing");
  expect_rank(argument, 2);
  if (array.extent[0] > 0 && array.extent[1] > 1 && array.stride[1] != 1) {
    refuse(argument.name, " has a column stride of ", array.stride[1],
           "; a row's columns must be adjacent. Declare the view Kokkos::LayoutRight (a CUDA view "
           "is column-major by default), or copy it into one");
  }
  admit(argument, types);
  return {const_cast<void*>(array.data), array.stride[0], array.type};
}

Vector Checker::vector(const Argument& argument, Types types, const Extent& length) {
  const Input& array = argument.array;
  if (!array) return {};
  expect_rank(argument, 1);
  expect_extent(argument, 0, length);
  admit(argument, types);
  return {const_cast<void*>(array.data), array.stride[0], array.type};
}

Vector Checker::adjacent_vector(const Argument& argument, Types types, const Extent& length) {
  const Vector result = vector(argument, types, length);
  if (result && length.size > 1 && result.stride != 1) {
    refuse(argument.name, " has a stride of ", result.stride, "; its elements must be adjacent");
  }
  return result;
}

Vector Checker::scalar(const Argument& argument, Types types) {
  const Input& array = argument.array;
  if (!array) return {};
  if (array.rank > 1) refuse(argument.name, " has rank ", array.rank, "; it must be a scalar");
  if (array.rank == 1 && array.extent[0] != 1) {
    refuse(argument.name, " has ", array.extent[0], " elements; it must be a scalar");
  }
  admit(argument, types);
  return {const_cast<void*>(array.data), 0, array.type};
}

void Checker::expect_extent(const Argument& argument, int axis, const Extent& extent) const {
  const std::int64_t size = argument.array.extent.at(axis);
  if (size == extent.size) return;
  const char* unit = argument.array.rank == 1 ? " elements" : axis == 0 ? " rows" : " columns";
  refuse(argument.name, " has ", size, unit, "; it must have ", extent.size, ", ", extent.source);
}

void Checker::expect_no_overlap() const {
  for (auto a = seen_.begin(); a != seen_.end(); ++a) {
    for (auto b = seen_.begin(); b != a; ++b) {
      if ((a->written || b->written) && overlap(Footprint(a->array), Footprint(b->array))) {
        refuse(a->name, " overlaps ", b->name,
               "; only a gradient may share memory, and only by being exactly the logits");
      }
    }
  }
}

void Checker::expect_rank(const Argument& argument, int rank) const {
  if (argument.array.rank == rank) return;
  refuse(argument.name, " has rank ", argument.array.rank, "; it must have rank ", rank);
}

void Checker::admit(const Argument& argument, Types types) {
  const std::string& name = argument.name;
  const Input& array = argument.array;
  if (std::find(types.begin(), types.end(), array.type) == types.end()) {
    std::ostringstream allowed;
    for (const Type* type = types.begin(); type != types.end(); ++type) {
      allowed << (type == types.begin() ? "" : type + 1 == types.end() ? " or " : ", ") << *type;
    }
    refuse(name, " is ", array.type, "; it must be ", allowed.str());
  }
  // With every byte within 2^62 of the first, no offset can overflow.
  double reach = 0;
  for (int axis = 0; axis < array.rank; ++axis) {
    const std::int64_t extent = array.extent.at(axis);
    const std::int64_t stride = array.stride.at(axis);
    if (extent < 0 || (extent > 1 && stride < 0)) {
      refuse(name, " has an extent of ", extent, " and a stride of ", stride,
             "; neither may be negative");
    }
    if (extent > 1) reach += static_cast<double>(extent) * static_cast<double>(stride);
  }
  if (reach > 0x1p59) refuse(name, " spans ", reach, " elements; the most is 2^59");

  const Footprint bytes(array);
  if (bytes.empty()) return;
  if (array.data == nullptr) refuse(name, " has no memory: its data pointer is null");
  if (array.memory != Memory::shared && array.memory != memory_) {
    refuse(name, " is in ", name_of(array.memory), " memory; this context needs ", name_of(memory_),
           " memory");
  }
  if (bytes.first % size_of(array.type) != 0) {
    refuse(name, " starts at a misaligned address; it must be a multiple of ", size_of(array.type));
  }
  if (argument.written && bytes.pitch < bytes.length) {
    refuse(name, " overlaps itself: its stride of ", array.stride[0], " must be at least ",
           bytes.length / size_of(array.type));
  }
  seen_.push_back(argument);
}

}  // namespace kloss::detail
