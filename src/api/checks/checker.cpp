#include "api/checks/checker.hpp"

#include <cmath>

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

const char* place_of(Memory memory) { return memory == Memory::host ? "host" : "device"; }

std::string name_or_number(Type type) {
  const char* const name = name_of(type);
  return name != nullptr ? name : "type number " + std::to_string(static_cast<int>(type));
}

}  // namespace

void Checker::expect_within_limits(const OptionField& field, double value) const {
  if (std::isinf(field.most)) {
    // Such a value may be infinite or NaN, but a finite one must also be finite as a float.
    if (!std::isfinite(value) || std::abs(value) <= FLT_MAX) return;
  } else if (value >= field.least && value <= field.most) {
    return;
  }
  if (field.most < FLT_MAX)
    refuse(field.name, " is ", value, "; it must lie in [", field.least, ", ", field.most, "]");
  refuse(field.name, " is ", value, "; it must be finite",
         std::isfinite(value) ? " as a float32" : "");
}

void Checker::check(const ArrayField& field, const Input& array, bool written) {
  if (!array) {
    if (field.required) refuse(field.name, " is missing");
    return;
  }
  if (field.lacks != nullptr) refuse(field.name, " needs ", field.lacks);
  check_shape(field, array);
  if (!field.types.has(array.type)) {
    std::string allowed;
    for (unsigned type = 0, left = field.types.bits; left != 0; ++type, left >>= 1) {
      if (left % 2 == 0) continue;
      allowed += (allowed.empty() ? ""
                  : left == 1     ? " or "
                                  : ", ") +
                 name_or_number(static_cast<Type>(type));
    }
    refuse(field.name, " is ", name_or_number(array.type), "; it must be ", allowed);
  }
  check_memory(field, array, written);
  expect_apart(field.name, array, written);
}

void Checker::expect_apart(const Name& name, const Input& array, bool written) {
  for (const Seen& other : seen_) {
    if ((written || other.written) && overlap(Footprint(array), Footprint(other.array))) {
      refuse(name, " overlaps ", other.name,
             "; only a gradient may share memory, and only by being exactly the logits");
    }
  }
  seen_.push_back({name, array, written});
}

void Checker::check_shape(const ArrayField& field, const Input& array) const {
  const Name& name = field.name;
  const int rank = field.shape.rank;
  if (rank == 0) {
    if (array.rank > 1) refuse(name, " has rank ", array.rank, "; it must be a scalar");
    if (array.rank == 1 && array.extent[0] != 1)
      refuse(name, " has ", array.extent[0], " elements; it must be a scalar");
    return;
  }
  if (array.rank != rank) refuse(name, " has rank ", array.rank, "; it must have rank ", rank);
  for (int axis = 0; axis < rank; ++axis) {
    const Extent& extent = field.shape.extent[axis];
    if (extent.reason == nullptr || array.extent.at(axis) == extent.in(sizes)) continue;
    const char* unit = rank == 1 ? " elements" : axis == 0 ? " rows" : " columns";
    refuse(name, " has ", array.extent.at(axis), unit, "; it must have ", extent.in(sizes), ", ",
           extent.reason);
  }
  const std::int64_t columns = rank == 2 ? array.extent[1] : 1;
  if (array.extent[0] > 0 && columns > 1 && array.stride[1] != 1) {
    refuse(name, " has a column stride of ", array.stride[1],
           "; a row's columns must be adjacent. Declare the view Kokkos::LayoutRight (a CUDA view "
           "is column-major by default), or copy it into one");
  }
  if (array.extent[0] < 2 || field.spacing == Spacing::any) return;
  const bool packed = field.spacing == Spacing::packed;
  if (packed ? array.stride[0] == columns : array.stride[0] >= columns) return;
  refuse(name, rank == 2 ? " has a row stride of " : " has a stride of ", array.stride[0],
         packed ? "; it must be " : "; it must be at least ", columns);
}

void Checker::check_memory(const ArrayField& field, const Input& array, bool written) const {
  const Name& name = field.name;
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
    refuse(name, " is in ", place_of(array.memory), " memory; this context needs ",
           place_of(memory_), " memory");
  }
  if (bytes.first % size_of(array.type) != 0) {
    refuse(name, " starts at a misaligned address; it must be a multiple of ", size_of(array.type));
  }
  if (written && bytes.pitch < bytes.length) {
    refuse(name, " overlaps itself: its stride of ", array.stride[0], " must be at least ",
           bytes.length / size_of(array.type));
  }
}

}  // namespace kloss::detail
