// Checks the caller's arrays, and turns them into the descriptors that kernels read.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "kloss/array.hpp"
#include "lanes/storage.hpp"

namespace kloss::detail {

std::ostream& operator<<(std::ostream& stream, Type type);

using Types = std::initializer_list<Type>;
inline constexpr Types logit_types = {Type::float32, Type::bfloat16, Type::float16};
inline constexpr Types index_types = {Type::int32, Type::int64};
inline constexpr Types float_type = {Type::float32};

/// Throws std::invalid_argument with `parts` as its message.
template <class... Parts>
[[noreturn]] void refuse(std::string_view verb, const Parts&... parts) {
  std::ostringstream message;
  ((message << "kloss::" << verb << ": ") << ... << parts);
  throw std::invalid_argument(message.str());
}

/// An array and the name that the caller knows it by.
struct Argument {
  std::string name;
  Input array;
  bool written;

  Argument(std::string called, const Input& input)
      : name(std::move(called)), array(input), written(false) {}
  Argument(std::string called, const Output& output)
      : name(std::move(called)), array(output), written(true) {}
};

/// What an extent must equal, and why.
struct Extent {
  std::int64_t size;
  std::string_view source;
};

class Checker {
 public:
  Checker(std::string_view verb, Memory memory) : verb_(verb), memory_(memory) {}

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    detail::refuse(verb_, parts...);
  }

  /// Required. Its columns must be adjacent.
  Matrix matrix(const Argument& argument, Types types);
  void expect_extent(const Argument& argument, int axis, const Extent& extent) const;

  // These are optional: an absent argument gives an absent vector.
  Vector vector(const Argument& argument, Types types, const Extent& length);
  Vector adjacent_vector(const Argument& argument, Types types, const Extent& length);
  /// Rank 0, or one element.
  Vector scalar(const Argument& argument, Types types);

  /// Refuses a written array that shares memory with any other seen so far.
  void expect_no_overlap() const;

 private:
  void admit(const Argument& argument, Types types);
  void expect_rank(const Argument& argument, int rank) const;

  std::string_view verb_;
  Memory memory_;
  std::vector<Argument> seen_;
};

}  // namespace kloss::detail
