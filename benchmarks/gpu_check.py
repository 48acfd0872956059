"""python -m benchmarks.gpu_check: the GPU tests and full-size benchmarks, offline, into one report.

It installs nothing, and needs only the libraries of the Python that runs it. Each part is a process of its own.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
_LONGEST_PART = 0.4  # of the whole time, so that one that hangs leaves room for others


def environment(scratch: Path, checkout: Path = ROOT) -> dict[str, str]:
    """In which a checkout's packages are installed, with their entry points."""
    packages = [checkout / "core", *sorted(path.parent for path in checkout.glob("plugins/*/pyproject.toml"))]
    for package in packages:
        project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
        name, version, points = project["name"], project["version"], project.get("entry-points", {}).get("lora_kit", {})
        (info := scratch / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text("[lora_kit]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
    paths = [scratch, ROOT, *(package / "src" for package in packages), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"HF_HUB_OFFLINE": "1", "LORA_KIT_CACHE": str(scratch / "cache"), "PYTHONUNBUFFERED": "1"}
    return os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


class Part:
    """Starts at once."""

    def __init__(self, name: str, arguments: list[str], scratch: Path, variables: dict[str, str]) -> None:
        self.name, self._log, self._started = name, scratch / f"{name}.log", time.monotonic()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                cwd=ROOT,
                env=variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def finish(self, seconds: float) -> tuple[bool, str]:
        """Whether it passed within that time, and its section of the report."""
        try:
            status = "passed" if self._process.wait(max(seconds, 0)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            status = "STOPPED, for want of time"
        finally:
            self.stop()
        printed = self._log.read_text(errors="replace")[-12_000:].strip()
        heading = f"## {self.name}: {status}, after {time.monotonic() - self._started:.0f} s"
        return status == "passed", f"{heading}\n\n```text\n{printed}\n```\n\n"

    def stop(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--size", choices=("full", "quarter", "toy"), default="full", help="toy rehearses it on a CPU.")
    options = parser.parse_args()
    deadline, failures = time.monotonic() + 60 * options.minutes, 0
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name, options.report.open("w") as report, contextlib.ExitStack() as stack:
        scratch, variables = Path(name), environment(Path(name))
        tests = [str(path) for path in ROOT.glob("tests/**/test_*.py") if "@pytest.mark.gpu" in path.read_text()]
        bench = ["benchmarks", "--size", options.size, "--models", name]
        parts = {
            "doctor": ["lora_kit", "doctor"],
            "Dream training": [*bench, "dream", "dropout"],
            "Dream decoding": [*bench, "graphs-dream", "caches", "adapters"],
            "GPU tests": ["pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider", *tests],
            "LLaDA2 training and decoding": [*bench, "graphs-llada2", "llada2", "sharing"],
        }
        # Random checkpoints take minutes to write, which the processor does while the GPU is busy.
        writers = {
            family: Part(f"Writing {family}", [*bench, f"write-{family.lower()}"], scratch, variables)
            for family in ("Dream", "LLaDA2")
        }
        for writer in writers.values():
            stack.callback(writer.stop)
        for title, arguments in parts.items():
            writer = writers.pop(title.split()[0], None)
            passed, text = writer.finish(deadline - time.monotonic()) if writer else (True, "")
            if passed and time.monotonic() < deadline:
                seconds = min(deadline - time.monotonic(), 60 * options.minutes * _LONGEST_PART)
                passed, text = Part(title, arguments, scratch, variables).finish(seconds)
            else:
                passed, text = False, f"## {title}: NOT RUN\n\n" + text * (not passed)
            failures += not passed
            print(text, end="", file=report, flush=True)
            print(text, end="", flush=True)
    sys.exit(f"{failures} of {len(parts)} parts did not pass. See {options.report}." if failures else 0)


if __name__ == "__main__":
    main()
