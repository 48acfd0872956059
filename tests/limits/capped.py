"""Runs commands under a cap on processor time and memory: python capped.py CASES.json. Prints what each said."""

import contextlib
import io
import json
import resource
import sys
import time

import psutil

import lora_kit
import lora_kit_retrieval
from lora_kit.cli.app import main

SECONDS, BYTES = 10, 1 << 30  # for each command, beyond what the libraries take to import

sys.dont_write_bytecode = True  # Python would keep a file that the limit on its size has cut short
lora_kit.train, lora_kit_retrieval.encode  # noqa: B018
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + BYTES, resource.RLIM_INFINITY))
for name, (arguments, disk) in json.loads(open(sys.argv[1]).read()).items():  # noqa: PTH123, SIM115
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + SECONDS, resource.RLIM_INFINITY))
    resource.setrlimit(resource.RLIMIT_FSIZE, (disk or resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    said, status = io.StringIO(), "no exit"
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        try:
            main(arguments)
        except SystemExit as stopped:
            status = stopped.code
        except Exception as error:
            status = f"traceback: {error!r}"
    print(json.dumps([name, status, said.getvalue()]), flush=True)
