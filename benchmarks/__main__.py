"""Time njt beside its peers and the physical limit."""

import argparse
import dataclasses
import importlib.util
import json
import platform
import re
import sys
from pathlib import Path

import torch

from benchmarks import harness, targets


def _suites() -> list[str]:
    """The modules here that define `cases`, found without importing what only some of them need."""
    files = sorted(Path(__file__).parent.glob("[!_]*.py"))
    return [file.stem for file in files if re.search(r"^def cases\(", file.read_text("utf-8"), re.MULTILINE)]


def _arguments() -> argparse.Namespace:
    suites = _suites()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(suites)} (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--match", default="", help="run the cases whose 'work, shape' matches this pattern")
    parser.add_argument("--seconds", type=float, help="for each contender (default: 0.1; 0.03 on a GPU)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kernels-only", action="store_true", help="on a GPU, leave out the host's time")
    parser.add_argument("--output", type=Path, help="a folder for the table, the figures as JSON and a chart")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in suites]:
        parser.error(f"no suite named {unknown[0]}: choose from {', '.join(suites)}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    arguments.suites = arguments.suites or suites
    arguments.seconds = arguments.seconds or (0.03 if arguments.device == "cuda" else 0.1)
    return arguments


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def _run(suite: str, device: torch.device, arguments: argparse.Namespace) -> list[harness.Result]:
    torch.manual_seed(arguments.seed)
    results = []
    for case in importlib.import_module(f"benchmarks.{suite}").cases(device):
        if re.search(arguments.match, f"{case.work}, {case.shape}"):
            results.append(harness.measure(case, device, arguments.seconds, arguments.kernels_only))
            print(
                f"[{suite} {len(results)}]", " | ".join(harness.row(results[-1])), file=sys.stderr, flush=True
            )
    return results


def _chart(results: list[harness.Result], title: str, path: Path) -> None:
    """A dot for each case and peer, in a line for each kind of work."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("no chart: pip install matplotlib", file=sys.stderr)
        return
    compared = [result for result in results if result.peers]
    figure = Figure(figsize=(8, 1.5 + 0.3 * len({result.work for result in compared})), layout="constrained")
    axes = figure.subplots()
    works = list(dict.fromkeys(result.work for result in compared))
    for peer in dict.fromkeys(peer for result in compared for peer in result.peers):
        met = [result for result in compared if peer in result.peers]
        ratios = [result.peers[peer] / result.ours for result in met]
        axes.scatter(ratios, [works.index(result.work) for result in met], alpha=0.7, label=peer)
    axes.set_yticks(range(len(works)), works)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", title="against")
    axes.axvline(1, color="grey")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.set(title=title, xlabel="how many times as fast njt is")
    figure.savefig(path)


def main() -> None:
    arguments = _arguments()
    device = torch.device(arguments.device)
    harness.steady_the_heap()
    setting = f"{_hardware(device)}, torch {torch.__version__}" + ", kernels only" * arguments.kernels_only
    by_suite = {}
    for suite in arguments.suites:
        if suite == "models" and not importlib.util.find_spec("transformers"):
            print("no models: pip install transformers", file=sys.stderr)
            continue
        results = by_suite[suite] = _run(suite, device, arguments)
        if not results:
            continue
        report = f"## {suite}\n\n{setting}\n\n{harness.table(results)}\n"
        print(report, flush=True)
        if arguments.output:
            arguments.output.mkdir(parents=True, exist_ok=True)
            stem = arguments.output / f"{suite}-{device.type}"
            stem.with_suffix(".md").write_text(report, "utf-8")
            figures = {"setting": setting, "seconds": [dataclasses.asdict(result) for result in results]}
            stem.with_suffix(".json").write_text(json.dumps(figures, indent=1))
            _chart(results, f"{suite}: {setting}", stem.with_suffix(".svg"))
    if device.type == "cpu":
        print(targets.summary(by_suite))


if __name__ == "__main__":
    main()
