#pragma once

#include "backend/space.hpp"
#include "simd/scalar.hpp"

namespace kloss::detail {

/// A Kokkos reducer for any value. `Rule` has `identity()` and `join(into, part)`.
template <class Value, class Rule>
class Reducer {
 public:
  using reducer = Reducer;
  using value_type = Value;
  using result_view_type = Kokkos::View<Value, Kokkos::AnonymousSpace, Kokkos::MemoryUnmanaged>;

  KLOSS_INLINE Reducer(Value& result, const Rule& rule) : result_(result), rule_(rule) {}

  KLOSS_INLINE void init(Value& value) const { value = rule_.identity(); }
  KLOSS_INLINE void join(Value& into, const Value& part) const { rule_.join(into, part); }

  KLOSS_INLINE Value& reference() const { return result_; }
  KLOSS_INLINE result_view_type view() const { return result_view_type(&result_); }
  KLOSS_INLINE bool references_scalar() const { return true; }

 private:
  Value& result_;
  Rule rule_;
};

}  // namespace kloss::detail
