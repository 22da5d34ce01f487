"""vendor_libraries.py DEPS NATIVE LAUNCHER [MPI_PATH]: makes the wheel's native folder stand alone.

It adds LAUNCHER, and mpirun and every library in use from the conda environment DEPS. A process
loads one library per name, and PyTorch, NumPy and Pillow bring their own libgomp, libstdc++,
libjpeg and more. So the copies get names of their own, and neither displaces the other's.
MPI_PATH is where the libraries of a site's own MPI are, if DEPS has none.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# A process can start MPI only once, so mpi4py must get the same library.
KEEPS_ITS_NAME = "libmpi.so.40"
# Every system has it, and two unwinders do not mix.
LEFT_TO_THE_SYSTEM = "libgcc_s.so.1"


def output_of(*words: str | Path) -> str:
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def matching(folder: Path, patterns: list[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def own_name(library: str) -> str:
    return library if library == KEEPS_ITS_NAME else library.replace(".so", "-lockstep.so", 1)


def relink(patchelf: Path, file: Path, libraries: list[str], folder: Path, *others: str) -> None:
    renames = [word for name in libraries for word in ("--replace-needed", name, own_name(name))]
    output_of(patchelf, *renames, file)
    path = ":".join([f"$ORIGIN/{os.path.relpath(folder, file.parent)}", *others])
    output_of(patchelf, "--set-rpath", path, file)


def rename_cxx_symbols(patchelf: Path, libraries: list[Path]) -> None:
    """The loader merges some C++ symbols over the whole process, whatever their libraries' names,
    which mixes up the locale tables of two copies of libstdc++."""
    users = [each for each in libraries if "libstdc++" in output_of("readelf", "--dynamic", each)]
    symbols = set()
    for library in users:
        for line in output_of("nm", "--dynamic", "--defined-only", library).splitlines():
            _, kind, name = line.partition("@")[0].split()
            if kind != "A" and (name.startswith("_Z") or "libstdc++" in library.name):
                symbols.add(name)
    with tempfile.NamedTemporaryFile("w") as table:
        table.writelines(f"{name} {name}.lockstep\n" for name in sorted(symbols))
        table.flush()
        output_of(patchelf, "--rename-dynamic-symbols", table.name, *users)


def add_licenses(deps: Path, copied: list[Path], folder: Path) -> None:
    files = {str(path.resolve().relative_to(deps)) for path in copied}
    lines = ["These packages of conda-forge are included. Their sources: https://conda-forge.org\n"]
    for record in sorted(deps.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if files.isdisjoint(package["files"]):
            continue
        lines.append(f"{package['name']} {package['version']}: {package['license']}")
        texts = Path(package.get("extracted_package_dir", deps)) / "info/licenses"
        if texts.is_dir():
            shutil.copytree(texts, folder / package["name"])
    folder.mkdir(exist_ok=True)
    (folder / "PACKAGES").write_text("\n".join(lines) + "\n")


def main(deps: Path, native: Path, launcher: str, *mpi_path: str) -> None:
    patchelf, folder = deps / "bin/patchelf", native / "lib"
    own = [native / "bin/lockstep", folder / "liblockstep.so"]
    output_of(Path(__file__).with_name("carry-libraries.sh"), deps, native, launcher, *own)
    for path in matching(folder, ["*.so*"]):
        if path.is_symlink() or path.name == LEFT_TO_THE_SYSTEM:
            path.unlink()

    libraries = [path.name for path in matching(folder, ["*.so*"]) if path not in own]
    for name in libraries:
        library = (folder / name).rename(folder / own_name(name))
        output_of(patchelf, "--set-soname", library.name, library)
    programs = ["bin/lockstep", "bin/prte", "bin/prted", "libexec/*", "lib/**/*.so*"]
    for file in matching(native, programs):
        relink(patchelf, file, libraries, folder, *mpi_path)
    rename_cxx_symbols(patchelf, matching(folder, ["*.so*"]))
    sources = [deps / "bin/mpirun", *(deps / "lib" / name for name in libraries)]
    add_licenses(deps, sources, native / "licenses")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), *sys.argv[3:])
