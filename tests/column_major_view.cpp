// Views.DoNotCompileIfColumnMajor expects this file to fail, with a message that names the remedy.
#include <Kokkos_Core.hpp>
#include <kloss/array.hpp>

#ifdef KLOSS_TEST_COLUMN_MAJOR
const kloss::Input logits = Kokkos::View<float**, Kokkos::LayoutLeft>();
#endif
