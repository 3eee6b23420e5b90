from pathlib import Path

from spack.package import (
    SkipTest,
    cache_extra_test_sources,
    conflicts,
    depends_on,
    extends,
    requires,
    run_after,
    variant,
    version,
    which,
    working_dir,
)
from spack_repo.builtin.build_systems.cmake import CMakePackage
from spack_repo.builtin.build_systems.cuda import CudaPackage

# The architectures that Kokkos 4.7 can be built for, and that kloss can use.
KOKKOS_ARCHITECTURES = (70, 72, 75, 80, 86, 87, 89, 90, 100, 120)


def kokkos_for(gpu: int) -> list[str]:
    """The nearest first. Kokkos takes one architecture, and starts on that GPU and later ones."""
    return [f"^kokkos cuda_arch={each}" for each in reversed(KOKKOS_ARCHITECTURES) if each <= gpu]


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
    variant("python", default=False, description="Install the package for PyTorch")
    variant("kernels", default=True, description="Kokkos Kernels, for a linear head on the host")
    conflicts("~kernels ~cuda", msg="only a build with CUDA can do without Kokkos Kernels")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("cmake@3.22:", type="build")
    conflicts("%gcc@:10", msg="kloss needs C++20")

    # The versions that kloss has been built with. The C API is always a shared library, so all that
    # goes into it is position independent.
    depends_on("kokkos@4.7.01,5.0.2 +pic cxxstd=20")
    depends_on("kokkos-kernels +blas +shared", when="+kernels")
    depends_on("kokkos-kernels +openmp", when="+kernels +openmp")
    depends_on("kokkos-kernels +cuda", when="+kernels +cuda")
    depends_on("blas", when="+kernels")
    # By default these have one thread.
    for blas in ("openblas", "blis", "amdblis", "intel-oneapi-mkl"):
        depends_on(f"{blas} threads=openmp", when=f"+kernels +openmp %[virtuals=blas] {blas}")
    depends_on("kokkos +openmp", when="+openmp")
    depends_on("kokkos ~openmp +serial", when="~openmp")
    depends_on("kokkos ~cuda", when="~cuda")

    depends_on("cuda@12.2:", when="+cuda")
    depends_on("kokkos +cuda +wrapper ~cmake_lang", when="+cuda")
    depends_on("cutlass-headers@4", when="+cutlass", type="build")
    depends_on("nccl@2.14:", when="+nccl")
    conflicts("cuda_arch=none", when="+cuda", msg="give your GPUs, as in cuda_arch=80,90")
    for arch in CudaPackage.cuda_arch_values:
        gpu = f"+cuda cuda_arch={arch}"
        if not arch.isdigit():
            conflicts(gpu, msg=f"use cuda_arch={arch[:-1]}; kloss chooses such features itself")
        elif int(arch) < KOKKOS_ARCHITECTURES[0]:
            conflicts(gpu, msg=f"kloss needs cuda_arch={KOKKOS_ARCHITECTURES[0]} or later")
        else:
            requires(*kokkos_for(int(arch)), when=gpu)
            depends_on(f"nccl {gpu}", when=f"+nccl {gpu}")
            depends_on(f"py-torch {gpu}", when=f"+python {gpu}", type="run")
            # py-torch does not pass its architectures on, and so would go without NCCL.
            depends_on(f"gloo {gpu}", when=f"+python {gpu}", type="run")
            depends_on(f"nccl {gpu}", when=f"+python {gpu}", type="run")

    extends("python@3.10:", when="+python")
    depends_on("py-nanobind@2.4:", when="+python", type="build")
    depends_on("py-torch@2.7: +distributed +gloo", when="+python", type="run")
    depends_on("py-torch +nccl", when="+python +cuda platform=linux", type="run")
    depends_on("py-torch ~cuda", when="+python ~cuda", type="run")

    depends_on("mpi", when="+mpi")
    depends_on("benchmark@1.7:", when="+perf")
    depends_on("python@3.10:", when="+perf", type="run")
    depends_on("googletest@1.12:", type="test")

    def cmake_args(self) -> list[str]:
        spec = self.spec
        arguments = [
            self.define("Kokkos_ROOT", spec["kokkos"].prefix),
            self.define("CMAKE_DISABLE_FIND_PACKAGE_KokkosKernels", spec.satisfies("~kernels")),
            self.define("KLOSS_ALLOW_CPU_ONLY", spec.satisfies("~cuda")),
            self.define("KLOSS_BUILD_TESTS", self.run_tests),
            self.define("KLOSS_ENABLE_NCCL", spec.satisfies("+nccl")),
            self.define("KLOSS_ENABLE_CUTLASS", spec.satisfies("+cutlass")),
            self.define_from_variant("KLOSS_ENABLE_MPI", "mpi"),
            self.define_from_variant("KLOSS_BUILD_PERF", "perf"),
            self.define_from_variant("KLOSS_BUILD_PYTHON", "python"),
            self.define_from_variant("BUILD_SHARED_LIBS", "shared"),
        ]
        if spec.satisfies("+cuda"):
            architectures = list(spec.variants["cuda_arch"].value)
            arguments.append(self.define("KLOSS_CUDA_ARCHITECTURES", architectures))
        if spec.satisfies("+python"):
            arguments.append(self.define("KLOSS_INSTALL_PYTHONDIR", spec["python"].package.platlib))
        return arguments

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

    def test_python(self) -> None:
        """check a loss on each device"""
        if self.spec.satisfies("~python"):
            raise SkipTest("it needs +python")
        self.spec["python"].command("-m", "kloss")
