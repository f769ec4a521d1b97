"""Install each package with cuda-tools alone, outside the checkout, and run its README's example.

Then build examples/downstream against the installed cuda-tools.
"""

import argparse
import os
import re
import subprocess
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ONE_RANK = {
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "RANK": "0",
    "WORLD_SIZE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def wheel_of(package: str) -> Path:
    (wheel,) = (ROOT / "dist").glob(f"{package.replace('-', '_')}-*.whl")
    return wheel


def audit(wheel: Path) -> None:
    subprocess.run(["abi3audit", "--strict", wheel], check=True)
    with zipfile.ZipFile(wheel) as archive:
        libraries = [name for name in archive.namelist() if re.search(r"\.(so|dylib)", name)]
    if libraries != ["cuda_tools/_core.abi3.so"]:
        raise SystemExit(f"{wheel.name} should hold one abi3 module, but has {libraries}")


def check(folder: Path, git_url: str | None, torch: str) -> None:
    def python(*arguments: str | Path) -> None:
        command = [folder / "env/bin/python", "-I", *arguments]
        subprocess.run(command, cwd=folder, env=os.environ | ONE_RANK, check=True)

    def pip(*arguments: str | Path) -> None:
        python("-m", "pip", "--quiet", "--disable-pip-version-check", *arguments)

    def try_package(name: str, *options: str) -> None:
        print(f"== {name}", flush=True)
        source = f"git+{git_url}#subdirectory=packages/{name}" if git_url else wheel_of(name)
        pip("install", "--no-compile", source, *options)
        readme = (ROOT / "packages" / name / "README.md").read_text()
        (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
        python("-c", example)

    venv.create(folder / "env", with_pip=True)
    try_package("cuda-tools", torch)
    python("-m", "cuda_tools")
    for name in sorted({path.name for path in ROOT.glob("packages/*")} - {"cuda-tools"}):
        # Not even an unfitting version of cuda-tools may send pip to an index for that name.
        try_package(name, "--no-deps")
        pip("check")
        pip("uninstall", "--yes", name)
    print("== examples/downstream", flush=True)
    pip("install", "scikit-build-core", "nanobind", "cmake", "ninja")
    pip("install", "--no-build-isolation", "--no-deps", ROOT / "examples/downstream")
    python("-m", "coded_search")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", metavar="URL", help="install from this repository, not from dist/")
    parser.add_argument("--torch", default="torch", help="the requirement for PyTorch")
    args = parser.parse_args()
    if not args.git:
        audit(wheel_of("cuda-tools"))
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary), args.git, args.torch)
