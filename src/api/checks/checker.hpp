// Checks the caller's options and arrays against what the table of fields says of them.
#pragma once

#include <vector>

#include "api/field_table.hpp"
#include "backend/refusal.hpp"

namespace kloss::detail {

class Checker {
 public:
  Checker(std::string_view verb, Memory memory) : verb_(verb), memory_(memory) {}

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    detail::refuse(verb_, parts...);
  }

  /// A front end whose numbers are doubles calls this before it rounds one to a float.
  void expect_within_limits(const OptionField& field, double value) const;

  template <class Value>
  void check(const OptionField& field, const Value& value) const {
    const std::optional<double> number = number_of(value);
    if (!number) return;
    if constexpr (std::is_enum_v<Value>) {
      if (name_of(value) == nullptr) refuse(field.name, " is ", *number, ", which names nothing");
    }
    expect_within_limits(field, *number);
    if (field.lacks != nullptr && *number != field.neutral)
      refuse(field.name, " needs ", field.lacks);
  }

  void check(const ArrayField& field, const Input& array, bool written);

  /// Remembers an array, and refuses it if it overlaps an earlier one and either is written.
  void expect_apart(const Name& name, const Input& array, bool written);

  /// What the arrays' extents are checked against.
  Sizes sizes{};

 private:
  struct Seen {
    Name name;
    Input array;
    bool written;
  };

  void check_shape(const ArrayField& field, const Input& array) const;
  void check_memory(const ArrayField& field, const Input& array, bool written) const;

  std::string_view verb_;
  Memory memory_;
  std::vector<Seen> seen_;
};

}  // namespace kloss::detail
