"""`doctor`."""

from typing import Annotated

import typer

from lora_kit.cli.options import Json
from lora_kit.cli.printing import print_facts, print_json, print_table
from lora_kit.common import LoraKitError, name_some


def doctor(
    device: Annotated[str, typer.Option(help="Device to try the kernels on.")] = "auto",
    dtype: Annotated[str, typer.Option(help="bf16, fp16, fp32, or auto.")] = "auto",
    json: Json = False,
) -> None:
    from lora_kit.tasks.doctor import diagnose

    report = diagnose(device, dtype)
    if json:
        print_json(report)
    else:
        print_facts(report["versions"] | report["plugins"] | report["devices"])
        print(f"\nOn {report['device']} in {report['dtype']}, against the plain path:")
        rows = [(k["kernel"], k["status"] + ", chosen" * k["chosen"], k["reason"]) for k in report["kernels"]]
        print_table([("KERNEL", "STATUS", "REASON"), *rows])
    if broken := [each["kernel"] for each in report["kernels"] if each["chosen"] and each["status"] == "failed"]:
        raise LoraKitError(f"{name_some(broken)} failed, with nothing to replace it. Try another --dtype or PyTorch.")
