// What the table of fields says about one option or array.
#pragma once

#include <array>
#include <limits>
#include <ostream>
#include <string_view>

#include "kloss/array.hpp"
#include "simd/storage.hpp"

namespace kloss::detail {

/// The prefix of a member's name: its `path` in C++, and its `key` in the Python binding.
struct Owner {
  std::string_view path;
  std::string_view key;
};

struct Name {
  Owner owner;
  std::string_view member;

  /// Writes the C++ name, marked for a Refusal.
  friend std::ostream& operator<<(std::ostream& stream, const Name& name) {
    return stream << '`' << name.owner.path << name.member << '`';
  }
};

/// What must be the same on every shard. `shape` includes the type.
enum class Agree { nothing, presence, shape, values };

struct OptionField {
  Name name;
  double least = -std::numeric_limits<double>::infinity();
  double most = std::numeric_limits<double>::infinity();
  /// If not null, this names an argument that the option needs and the call does not have. The
  /// option must then be absent or `neutral`.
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

/// The extents that the arrays of one call share.
struct Sizes {
  std::int64_t rows, width, features;
  std::int64_t teacher_rows, teacher_width, teacher_features;
  std::int64_t classes;  ///< of the whole vocabulary
  std::int64_t ids;      ///< of each row
  std::int64_t top;      ///< the k of a top-k
  std::int64_t among;
  std::int64_t kept_rows;
};

/// One of the sizes, plus `plus`, rounded up to a multiple of `multiple`.
struct Extent {
  std::int64_t Sizes::*axis = nullptr;
  const char* reason = nullptr;  ///< why it must be that; null if this array is what sets the size
  int plus = 0;
  int multiple = 1;

  std::int64_t in(const Sizes& sizes) const {
    if (axis == nullptr) return 1;
    return multiple == 1 ? sizes.*axis + plus : round_up(sizes.*axis + plus, multiple);
  }
  bool differs_by_shard() const { return axis == &Sizes::width || axis == &Sizes::teacher_width; }
};

struct Shape {
  int rank = 0;  ///< a scalar may also be a vector of one element
  Extent extent[2] = {};
};

/// What the stride between rows may be. A matrix's columns must be adjacent in any case.
enum class Spacing { any, separate_rows, packed };

struct ArrayField {
  Name name;
  Types types;
  Shape shape;
  Agree agree;
  const char* lacks = nullptr;  ///< if not null, the array must be absent; as for an option
  bool required = false;
  Spacing spacing = Spacing::any;
};

}  // namespace kloss::detail
