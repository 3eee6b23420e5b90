from pathlib import Path

from spack.package import (
    cache_extra_test_sources,
    conflicts,
    depends_on,
    run_after,
    variant,
    version,
    which,
    working_dir,
)
from spack_repo.builtin.build_systems.cmake import CMakePackage
from spack_repo.builtin.build_systems.cuda import CudaPackage


class Kloss(CMakePackage, CudaPackage):
    """Fast losses and gradients for language models, on Kokkos."""

    # The checkout that holds this recipe.
    git = Path(__file__).resolve().parents[5].as_uri()
    test_requires_compiler = True

    version("develop", branch="main")

    variant("openmp", default=True, description="Use all cores for data on the host")
    variant("mpi", default=True, description="Shard the vocabulary over MPI")
    variant("nccl", default=False, when="+cuda", description="Shard the vocabulary over NCCL")
    variant("cutlass", default=True, when="+cuda cuda_arch=90", description="Hopper's fused head")
    variant("shared", default=True, description="Build the C++ libraries as shared ones")
    variant("perf", default=False, description="Install the benchmarks")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("cmake@3.22:", type="build")
    conflicts("%gcc@:10", msg="kloss needs C++20")

    # The C API is always a shared library, so all that goes into it is position independent.
    depends_on("kokkos@4.3: +pic cxxstd=20")
    depends_on("kokkos-kernels@4.3: +blas +shared")
    depends_on("kokkos-kernels +openmp", when="+openmp")
    depends_on("kokkos +openmp", when="+openmp")
    depends_on("kokkos ~openmp +serial", when="~openmp")
    depends_on("kokkos ~cuda", when="~cuda")

    depends_on("cuda@12.2:", when="+cuda")
    depends_on("kokkos@4.7.01:", when="+cuda ^cuda@13:")
    depends_on("kokkos +cuda +wrapper", when="+cuda")
    depends_on("cutlass@4.2:", when="+cutlass", type="build")
    depends_on("nccl@2.14:", when="+nccl")
    conflicts("cuda_arch=none", when="+cuda", msg="Kokkos needs one cuda_arch, such as 90")
    for arch in CudaPackage.cuda_arch_values:
        depends_on(f"kokkos cuda_arch={arch}", when=f"+cuda cuda_arch={arch}")
        depends_on(f"kokkos-kernels +cuda cuda_arch={arch}", when=f"+cuda cuda_arch={arch}")
        depends_on(f"nccl cuda_arch={arch}", when=f"+nccl cuda_arch={arch}")

    depends_on("mpi", when="+mpi")
    depends_on("benchmark@1.7:", when="+perf")
    depends_on("python@3.10:", when="+perf", type="run")
    depends_on("googletest@1.12:", type="test")

    def cmake_args(self) -> list[str]:
        return [
            self.define("Kokkos_ROOT", self.spec["kokkos"].prefix),
            self.define("KokkosKernels_ROOT", self.spec["kokkos-kernels"].prefix),
            self.define("KLOSS_BUILD_TESTS", self.run_tests),
            self.define("KLOSS_ENABLE_NCCL", self.spec.satisfies("+nccl")),
            self.define("KLOSS_ENABLE_CUTLASS", self.spec.satisfies("+cutlass")),
            self.define("KLOSS_HOST_FLAGS", ""),  # Spack's compiler wrapper sets the target
            self.define_from_variant("KLOSS_ENABLE_MPI", "mpi"),
            self.define_from_variant("KLOSS_BUILD_PERF", "perf"),
            self.define_from_variant("BUILD_SHARED_LIBS", "shared"),
        ]

    @run_after("install")
    def keep_examples(self) -> None:
        cache_extra_test_sources(self, ["examples"])

    def test_examples(self) -> None:
        """build and run the examples against the installed package"""
        source = Path(self.test_suite.current_test_cache_dir) / "examples"
        prefixes = [each.prefix for each in self.spec.traverse(deptype="link")]
        tools = self.spec["cmake"].prefix.bin
        cmake, ctest = which(tools.cmake, required=True), which(tools.ctest, required=True)
        with working_dir(str(source / "build"), create=True):
            cmake(str(source), self.define("CMAKE_PREFIX_PATH", prefixes))
            cmake("--build", ".")
            ctest("--output-on-failure", "--no-tests=error")
