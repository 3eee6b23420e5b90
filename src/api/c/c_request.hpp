// From the C API's structs to a request. All further checks are the C++ API's own.
#pragma once

#include "api/checks/checker.hpp"

namespace kloss::detail {

/// `given`, or the defaults if that is null.
template <class Struct>
Struct complete(std::string_view verb, const char* name, const Struct* given, Struct defaults) {
  if (given == nullptr) return defaults;
  if (given->size != sizeof defaults) {
    refuse(verb, name, ".size is ", given->size,
           "; start the struct from its KLOSS_*_INIT value, in this version's header");
  }
  return *given;
}

/// A visitor of the table of fields.
struct FromC {
  std::string_view verb;
  Memory memory;
  Sizes sizes;

  template <class Void>
  void operator()(const ArrayField& field, Array<Void>& array, const auto& given) const {
    if (given.type == KLOSS_ABSENT) {
      if (given.data != nullptr)
        refuse(verb, field.name, " has data, but its type is KLOSS_ABSENT");
      return;
    }
    const std::int64_t columns = field.shape.extent[1].in(sizes);
    array = {given.data,
             static_cast<Type>(given.type - KLOSS_FLOAT32),
             memory,
             field.shape.rank,
             {field.shape.extent[0].in(sizes), columns},
             {given.stride != 0 ? given.stride : columns, 1}};
  }

  template <class Value, class Number>
  requires std::is_scalar_v<Value>
  void operator()(const OptionField& /*field*/, Value& value, const Number& given) const {
    value = static_cast<Value>(given);
  }

  /// 0 stands for absent.
  template <class Value, class Number>
  void operator()(const OptionField& /*field*/, std::optional<Value>& value,
                  const Number& given) const {
    if (given != 0) value = static_cast<Value>(given);
  }

  /// A negative number stands for false.
  void operator()(const OptionField& /*field*/, std::optional<bool>& value,
                  const std::int32_t& given) const {
    if (given != 0) value = given > 0;
  }

  void operator()(const OptionField& field, std::optional<double>& value,
                  const kloss_factor& given) const {
    if (given.number == nullptr) return;
    if (given.array.type != KLOSS_ABSENT)
      refuse(verb, field.name, " has both a number and an array");
    value = *given.number;
  }
};

}  // namespace kloss::detail
