// On the host, the small kernels' teams are single iterations of a range. That starts faster than
// a team policy, and in Kokkos 3 it also works on a thread other than the one that started Kokkos.
#pragma once

#include "lanes/team.hpp"

namespace kloss::detail {

struct Solo;

template <>
class Team<Solo> {
 public:
  struct Member {
    int number;
    int count;
  };

  KLOSS_INLINE explicit Team(const Member& member) : member_(member) {}

  KLOSS_INLINE int number() const { return member_.number; }
  KLOSS_INLINE int count() const { return member_.count; }
  KLOSS_INLINE int rank() const { return 0; }
  KLOSS_INLINE int size() const { return 1; }
  KLOSS_INLINE unsigned draw(unsigned* counter) { return Kokkos::atomic_fetch_add(counter, 1U); }
  template <class Fields>
  KLOSS_INLINE void fold(Fields /*fields*/) {}

 private:
  Member member_;
};

template <class Kernel>
struct SoloLeague {
  Kernel kernel;
  int teams;

  KLOSS_INLINE void operator()(std::int64_t number) const {
    kernel({static_cast<int>(number), teams});
  }
};

/// Runs `Kernel{arguments...}`, which uses no scratch, on `teams` teams.
template <template <class> class Kernel, class Space, class... Arguments>
void launch_small_teams(const std::string& label, const Space& space, std::int64_t teams,
                        const Arguments&... arguments) {
  if constexpr (is_host<Space>) {
    launch_range(label, space, teams,
                 SoloLeague<Kernel<Solo>>{{arguments...}, static_cast<int>(teams)});
  } else {
    launch_teams(label, space, teams, most_team_size, 0, Kernel<Space>{arguments...});
  }
}

}  // namespace kloss::detail
