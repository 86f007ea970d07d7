"""Every example in the README and the docs runs, and so does every tutorial."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # TorchScript reads a function's source from its file.
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples(page)), "utf-8")
    runpy.run_path(str(script), run_name="examples")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_list_of_ops_is_current():
    listing = runpy.run_path(str(ROOT / "docs" / "list_ops.py"))
    assert listing["PAGE"].read_text("utf-8") == listing["text"](), "run python docs/list_ops.py"


def run_tutorial(name, *arguments, cwd, launcher=()):
    command = [sys.executable, *launcher, str(ROOT / "tutorials" / name), *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_main_job_on_a_file_saved_on_windows(tmp_path):
    pytest.importorskip("transformers")
    text = (
        "\ufeffOne caf\u00e9.\r\n\r\nA second paragraph,\r\nwhich is longer.\r\n \r\n" + "Very long. " * 200
    )
    (tmp_path / "text.txt").write_bytes(text.encode())
    output = run_tutorial("2_pretrained_encoder.py", "text.txt", cwd=tmp_path)
    assert output.startswith("3 paragraphs")
    assert float(re.search(r"differ by at most (\S+)\.$", output)[1]) < 1e-4


def test_the_basics(tmp_path):
    assert "means: [1.5, 3.0, 5.0]" in run_tutorial("1_basics.py", cwd=tmp_path)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_training_a_gpt(processes, tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    output = run_tutorial("3_train_gpt.py", "--steps", 10, cwd=tmp_path, launcher=torchrun * (processes - 1))
    padded, jagged = map(float, re.findall(r"loss (\S+) after", output))
    assert padded == pytest.approx(jagged, abs=0.01)
    assert jagged < 5
    assert "\nA class definition is " in output
    assert (tmp_path / "loss.png").exists()


def test_the_recommender(tmp_path):
    assert int(re.search(r"(\d+)%$", run_tutorial("4_recommender.py", cwd=tmp_path))[1]) > 85


def test_adding_an_op(tmp_path):
    pytest.importorskip("triton")
    assert "agree" in run_tutorial("5_add_an_op.py", cwd=tmp_path)
