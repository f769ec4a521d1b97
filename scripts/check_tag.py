"""Print the package that a tag <package>-v<version> releases, or say why it releases none."""

import re
import sys
from pathlib import Path

PACKAGES = Path(__file__).resolve().parent.parent / "packages"


def package_of(tag: str) -> str:
    package, _, version = tag.rpartition("-v")
    if package not in (names := sorted(path.name for path in PACKAGES.iterdir())):
        raise SystemExit(f"{tag} is not <package>-v<version> for any of {', '.join(names)}")
    project = (PACKAGES / package / "pyproject.toml").read_text()
    (declared,) = re.findall(r'^version = "(.*)"$', project, re.MULTILINE)
    if version != declared:
        raise SystemExit(f"{tag} does not match {package}'s version, {declared}")
    if f"## {version}" not in (PACKAGES / package / "CHANGELOG.md").read_text().splitlines():
        raise SystemExit(f"{package}'s changelog has no section for {version}")
    return package


if __name__ == "__main__":
    print(package_of(sys.argv[1]))
