"""The guest's first process: runs the job, prints its status, and powers off."""

import ctypes
import json
import os
import subprocess
import termios

libc = ctypes.CDLL(None)
for kind, path in (("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev"), ("tmpfs", "/dev/shm")):
    os.makedirs(path, exist_ok=True)
    libc.mount(kind.encode(), path.encode(), kind.encode(), 0, None)
os.makedirs("/tmp", exist_ok=True)
with open("/job.json") as file:
    job = json.load(file)
status = subprocess.call(job["command"], cwd=job["folder"], env=job["environment"], stdin=subprocess.DEVNULL)
print(f"\nbochs-guest: status {status}", flush=True)
termios.tcdrain(1)
libc.reboot(0x4321FEDC)
