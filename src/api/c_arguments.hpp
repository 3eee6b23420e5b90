// From the C API's structs to the C++ API's. All further checks are the C++ API's own.
#pragma once

#include <cstring>

#include "api/checker.hpp"
#include "kloss/arguments.hpp"
#include "kloss/kloss.h"

namespace kloss::detail {

/// `given`, with defaults for the members that its program does not know. When a struct grows, its
/// former size becomes valid here too.
template <class Struct>
Struct complete(std::string_view verb, const char* name, const Struct* given, Struct defaults) {
  if (given == nullptr) return defaults;
  if (given->size != sizeof defaults) {
    refuse(verb, name, ".size is ", given->size, "; this library knows ", sizeof defaults,
           ". Start the struct from its KLOSS_*_INIT value, of a header no newer than the library");
  }
  std::memcpy(&defaults, given, given->size);
  return defaults;
}

class CArguments {
 public:
  CArguments(std::string_view verb, Memory memory) : verb_(verb), memory_(memory) {}

  /// These two come first: the other arguments take their shapes from them.
  Logits logits(const kloss_source* given);
  Objective objective(const kloss_objective* given);
  Targets targets(const kloss_targets* given) const;
  Outputs outputs(const kloss_outputs* given) const;
  Upstream upstream(const kloss_upstream* given) const;
  Gradient gradient(const kloss_gradient* given) const;

  template <class CArray>
  auto array(const CArray& given, int rank, std::int64_t rows = 1, std::int64_t columns = 1) const {
    using Result = Array<std::remove_pointer_t<decltype(given.data)>>;
    if (given.type == KLOSS_ABSENT) {
      if (given.data != nullptr) refuse(verb_, "an array has data, but its type is KLOSS_ABSENT");
      return Result();
    }
    return Result(given.data, static_cast<Type>(given.type - KLOSS_FLOAT32), memory_, rank,
                  {rows, columns}, {given.stride != 0 ? given.stride : columns, 1});
  }

  Factor factor(const kloss_factor& given, int rank = 0) const;
  Output saved(const float* given) const;

 private:
  Teacher source(const char* name, const kloss_source& given) const;
  Destination destination(const kloss_destination& given, int rank, std::int64_t rows,
                          std::int64_t columns) const;
  template <class CArray>
  auto terms(const CArray (&given)[KLOSS_TERM_CAPACITY], int rank) const;

  std::string_view verb_;
  Memory memory_;
  std::int64_t rows_ = 0;
  kloss_source student_ = KLOSS_SOURCE_INIT;
  int loss_rank_ = 0;
};

}  // namespace kloss::detail
