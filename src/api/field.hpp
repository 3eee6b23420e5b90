// What the table of fields says about one option or array.
#pragma once

#include <limits>
#include <ostream>
#include <string_view>

#include "kloss/array.hpp"

namespace kloss::detail {

/// What comes before a member's name: in C++, and in the Python binding.
struct Owner {
  std::string_view path;
  std::string_view key;
};

struct Name {
  Owner owner;
  std::string_view member;

  friend std::ostream& operator<<(std::ostream& stream, const Name& name) {
    return stream << name.owner.path << name.member;
  }
};

/// What of a field must be the same on every rank. `shape` includes the type.
enum class Agree { nothing, presence, shape, values };

struct OptionField {
  Name name;
  double least = -std::numeric_limits<double>::infinity();
  double most = std::numeric_limits<double>::infinity();
  /// If not null, what the call lacks for this option to be other than absent or `neutral`.
  const char* lacks = nullptr;
  double neutral = std::numeric_limits<double>::quiet_NaN();
  Agree agree = Agree::values;
};

/// A set of element types.
struct Types {
  unsigned bits;

  template <class... Each>
  static constexpr Types of(Each... each) {
    return Types{
        ((static_cast<unsigned>(each) < 32 ? 1U << static_cast<unsigned>(each) : 0) | ...)};
  }
  bool has(Type type) const { return (bits & of(type).bits) != 0; }
};

inline constexpr Types logit_types = Types::of(Type::float32, Type::bfloat16, Type::float16);
inline constexpr Types index_types = Types::of(Type::int32, Type::int64);
inline constexpr Types float_type = Types::of(Type::float32);

struct Extent {
  std::int64_t size = 1;
  const char* reason = nullptr;  ///< why it must be that; null if the array itself sets it
  bool sharded = false;          ///< each rank has its own
};

struct Shape {
  int rank = 0;  ///< a scalar may also be a vector of one
  Extent extent[2] = {};
};

/// A matrix's columns are adjacent in any case.
enum class Spacing { any, separate_rows, packed };

struct ArrayField {
  Name name;
  Types types;
  Shape shape;
  Agree agree;
  const char* lacks = nullptr;  ///< if not null, what the call lacks for this array to be given
  bool required = false;
  Spacing spacing = Spacing::any;
};

}  // namespace kloss::detail
