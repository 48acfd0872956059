"""`lora-kit`, sending itself a signal: python signalled.py SIGNAL TEXT COUNT ARGUMENTS...

It comes just before the COUNT-th time that a path with TEXT in it is opened, renamed or deleted.
"""

import os
import signal
import sys

from lora_kit.cli.app import main

number, text, left = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])


def watch(event, arguments):
    global left
    if event in ("open", "os.rename", "os.remove") and text in str(arguments[0]):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), number)


signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
sys.addaudithook(watch)
main(sys.argv[4:])
