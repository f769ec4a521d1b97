"""Tags release only what they name, and no instruction asks an index for one of our packages."""

import re
import runpy
import shlex
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = sorted(path.name for path in ROOT.glob("packages/*"))
package_of = runpy.run_path(str(ROOT / "scripts/check_tag.py"))["package_of"]


@pytest.mark.parametrize("package", PACKAGES)
def test_a_tag_must_match_the_version(package):
    assert package_of(f"{package}-v{version(package)}") == package
    with pytest.raises(SystemExit, match="does not match"):
        package_of(f"{package}-v99.0")


@pytest.mark.parametrize("tag", ["v0.1.0", "adam-v0.1.0", "lkf", "lkf-0.1.0"])
def test_other_tags_are_refused(tag):
    with pytest.raises(SystemExit, match="is not <package>-v<version>"):
        package_of(tag)


def test_install_commands_name_paths_or_urls():
    patterns = "README.md", "docs/*.md", "packages/*/README.md", "examples/*/pyproject.toml"
    text = "".join(page.read_text() for pattern in patterns for page in ROOT.glob(pattern))
    commands = re.findall(r"pip install ([^`\n]*)", text.replace("\\\n", ""))
    assert len(commands) > len(PACKAGES)
    for command in commands:
        assert not {word.replace("_", "-") for word in shlex.split(command)} & set(PACKAGES)
        if "packages/" in command or "examples/" in command:
            assert "packages/cuda-tools" in command or "--no-deps" in command
