"""The files of results and predictions. However a command ends, they lose no run that has ended."""

import contextlib
import itertools
import json
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lora_kit import LoraKitError
from lora_kit.commands import check_replaceable, log, staged_file, text_output
from lora_kit.processes import is_main_process
from lora_kit_lm_eval.results import PREDICTIONS, RESULTS
from lora_kit_lm_eval.settings import RunSettings


def check_outputs(settings: RunSettings) -> None:
    files = [(settings.output, RESULTS, "results"), (settings.predictions, PREDICTIONS, "predictions")]
    paths = [Path(name).expanduser().resolve() for name, _, _ in files if name]
    if len(set(paths)) < len(paths):
        raise LoraKitError("--output and --predictions name the same file. Give each its own.")
    for name, header, what in files:
        if name is not None:
            start = _opening(header).encode()
            check_replaceable(name, lambda line, start=start: line.startswith(start), f"a benchmark's {what}")  # type: ignore[misc]


@contextlib.contextmanager
def saving(
    results: Mapping[str, Any], predictions: Sequence[Mapping[str, Any]], settings: RunSettings
) -> Iterator[Callable[[], None]]:
    """Opens the files at once, and writes them when the block ends. Yields a function to call after each run.

    That saves drafts beside the files, which outlast a kill. If the block fails, and either file holds an earlier
    command's work, both stay as they are and the drafts are kept.
    """

    def results_text() -> Iterator[str]:
        rest = {name: value for name, value in results.items() if name not in RESULTS}
        yield _opening(RESULTS) + json.dumps(rest, indent=2, ensure_ascii=False)[1:] + "\n"

    def predictions_text() -> Iterator[str]:
        return (json.dumps(line, ensure_ascii=False) + "\n" for line in predictions)

    # The scores come first, so that they outlast predictions that fill the disk.
    wanted = ((settings.output, results_text), (settings.predictions, predictions_text))
    outputs = [_Output(name, text) for name, text in wanted if name is not None and is_main_process()]
    is_taken = any(each.is_file and each.path.exists() and each.path.stat().st_size for each in outputs)
    number = next(n for n in itertools.count(1) if not any(os.path.lexists(each.draft(n)) for each in outputs))

    def save() -> None:
        for each in outputs:
            each.save_draft(number)

    with _exit_on_signals(), contextlib.ExitStack() as stack:
        for each in reversed(outputs):
            stack.enter_context(each.writing(results, number, is_taken))
        yield save


class _Output:
    def __init__(self, name: str, text: Callable[[], Iterable[str]]) -> None:
        self.name, self.path, self._text = name, Path(name).expanduser(), text
        # Not a stream, such as /dev/stdout, which has nothing to lose and no folder for a draft.
        self.is_file = self.path.parent != Path("/dev") and (self.path.is_file() or not self.path.exists())

    def draft(self, number: int) -> Path:
        path = self.path.resolve()
        return path.with_name(f"{path.stem}.incomplete-{number}{path.suffix}")

    def save_draft(self, number: int) -> None:
        if not self.is_file:
            return
        if not (draft := self.draft(number)).exists():
            log.info(f"Until {self.name} is written, {draft} has the runs that have ended.")
        with staged_file(draft) as staging, staging.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(self._text())

    @contextlib.contextmanager
    def writing(self, results: Mapping[str, Any], number: int, is_taken: bool) -> Iterator[None]:
        failure: BaseException | None = None
        with text_output(self.name) as file:
            try:
                yield
            except BaseException as error:  # Ctrl-C too
                if not results["runs"]:
                    raise
                if is_taken and self.is_file:
                    self.save_draft(number)
                    log.warning(f"{self.draft(number)} has the runs that ended. {self.name} is as it was.")
                    raise
                failure = error
            file.writelines(self._text())
        if self.is_file:
            self.draft(number).unlink(missing_ok=True)
        if failure:
            log.warning(f"{self.name} has the runs that ended.")
            raise failure


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the block as Ctrl-C does, unless nohup or the program has other plans for them."""
    process = os.getpid()

    def leave(number: int, _: Any) -> None:
        if os.getpid() != process:  # a metric's worker, which inherited this
            os._exit(128 + number)
        raise SystemExit(128 + number)  # not an Exception, which a task's code may swallow

    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in known if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _opening(header: Mapping[str, Any]) -> str:
    return json.dumps(header)[:-1] + ","
