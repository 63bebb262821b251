"""Children start whatever the program's other threads do."""

import subprocess
import sys

PROGRAM = """
import os, sys, threading
from fedmq.shared.processes import ChildProcess, scratch_folder

def change_the_environment():
    while True:
        for number in range(300):
            os.putenv(f"SETTING_{number}", "1")
        for number in range(300):
            os.unsetenv(f"SETTING_{number}")

sys.setswitchinterval(1e-4)
threading.Thread(target=change_the_environment, daemon=True).start()
for _ in range(30):
    with scratch_folder():
        ChildProcess(["true"]).stop()
"""


def test_a_child_starts_while_another_thread_changes_the_environment():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
