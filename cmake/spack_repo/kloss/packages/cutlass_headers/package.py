from spack.package import Prefix, Spec, Version, install_tree, version
from spack_repo.builtin.build_systems.generic import Package
from spack_repo.builtin.packages.cutlass.package import Cutlass


class CutlassHeaders(Package):
    """CUTLASS's headers alone. Spack's cutlass also compiles its whole library of kernels."""

    homepage = Cutlass.homepage
    git = Cutlass.git
    url = Cutlass.url

    for number, source in Cutlass.versions.items():
        if number >= Version("4.1"):
            version(str(number), **source)

    def install(self, spec: Spec, prefix: Prefix) -> None:
        install_tree("include", prefix.include)
