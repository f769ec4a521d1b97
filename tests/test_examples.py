"""The examples, the benchmarks and the Python code in the documentation run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.check_installs import ONE_RANK

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda p: str(p.relative_to(ROOT)))
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in ONE_RANK.items():
        monkeypatch.setenv(name, value)
    exec(compile(code_of(page), str(page), "exec"), {})


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page} links to {target}"


def test_the_demo_trains_and_draws(tmp_path):
    picture = tmp_path / "curves.png"
    table = python("examples/demo.py", "--steps", "30", "--picture", picture)
    losses = [float(loss) for loss in re.findall(r"^\w.*? (\d\.\d{3}) ", table, re.MULTILINE)]
    assert len(losses) == 6
    assert re.search(r"^LKF +\d.*^Choco, Sign\(\) +\d", table, re.MULTILINE | re.DOTALL)
    assert max(losses) < 5  # guessing bytes gives 5.5
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("script", "length"),
    [("mfac_study", "--steps=4"), ("kfac_study", "--steps=4"), ("copper", "--iterations=1")],
)
def test_a_study_draws(script, length, tmp_path):
    python(f"examples/{script}.py", length, "--seeds=1", "--picture", tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_benchmark_prints_its_table():
    options = ["--models", "tiny-tensors", "--dtypes", "float32", "--rounds", "1"]
    table = python("-m", "benchmarks", "micro-adam", *options)
    for contender in ("MicroAdam", "AdamW(fused=True)", "plain PyTorch"):
        assert f"\n{contender} " in table
