"""Runs a program in Bochs, as the guest's first process. See README.md."""

import contextlib
import os
import pty
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "bochs-guest"
BIOS, VGA = Path("/usr/share/bochs/BIOS-bochs-latest"), Path("/usr/share/vgabios/vgabios.bin")
LOADER = [Path("/usr/lib/ISOLINUX/isolinux.bin"), Path("/usr/lib/syslinux/modules/bios/ldlinux.c32")]
UNAVAILABLE, TIMEOUT_SECONDS = 77, 600
# Bochs describes the cleared features wrongly. The program's end is a panic, which ends Bochs.
LINUX_OPTIONS = [
    "initrd=initrd console=ttyS0,115200 quiet mitigations=off cryptomgr.notests",
    "clearcpuid=xsaves,xsavec panic=-1 reboot=t",
    "LD_PRELOAD=/emulator.so XEON_EMULATOR_ACTIVE=1 FOREIGN_FLOAT_MODES=1",
]
BOCHSRC = f"""
cpu: model=corei7_skylake_x, ips=100000000, ignore_bad_msrs=1, reset_on_triple_fault=0
memory: guest=768, host=768
romimage: file={BIOS}
vgaromimage: file={VGA}
vga: update_freq=1, realtime=0
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
speaker: enabled=0
sound: driver=dummy
log: log
panic: action=fatal
error: action=ignore
"""


def output(*command, folder=None):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"bochs-guest: {command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def kernel(work):
    if not (image := CACHE / "vmlinuz").exists():
        package = re.search(
            r"Depends: (linux-image-\S+)", output("apt-cache", "depends", "linux-image-cloud-amd64")
        )[1]
        output("apt-get", "download", package, folder=work)
        output("dpkg", "-x", next(work.glob("linux-*.deb")), work / "linux")
        CACHE.mkdir(parents=True, exist_ok=True)
        shutil.move(next(work.glob("linux/boot/vmlinuz-*")), CACHE / "new").replace(image)
    return image


def initramfs(files):
    """In cpio's "newc" format, from each guest path to the host file that it copies."""
    entries = {folder: None for file in files for folder in file.parents} | files
    archive = b""
    for name, source in [*sorted(entries.items()), ("TRAILER!!!", None)]:
        label, data = (str(name).lstrip("/") or ".").encode() + b"\0", source.read_bytes() if source else b""
        fields = 0, 0o100755 if source else 0o40755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(label), 0
        for part in (b"070701" + b"".join(b"%08x" % field for field in fields) + label, data):
            archive += part + bytes(-len(part) % 4)
    return archive


def make_disc(work, program, arguments):
    emulator = Path(output("sh", Path(__file__).parents[1] / "xeon-emulator/build").strip())
    libraries = map(Path, re.findall(r"(/\S+) \(0x", output("ldd", program, emulator)))
    files = {Path("/init"): program, Path("/emulator.so"): emulator} | {path: path for path in libraries}
    (disc := work / "disc").mkdir()
    (disc / "initrd").write_bytes(initramfs(files))
    for file in (kernel(work), *LOADER):
        shutil.copy(file, disc)
    options = " ".join([*LINUX_OPTIONS, "--", *arguments])
    (disc / "isolinux.cfg").write_text(f"default linux\nlabel linux\nkernel vmlinuz\nappend {options}\n")
    boot = ["-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table"]
    output("xorriso", "-as", "mkisofs", *boot, "-o", "boot.iso", "disc", folder=work)


def emulate(work):
    """Returns what Bochs itself says. Its display needs a terminal, and its debugger a first command."""
    (work / "bochsrc").write_text(BOCHSRC)
    (work / "commands").write_text("continue\nquit\n")
    line = ["timeout", "-s", "KILL", str(TIMEOUT_SECONDS), "bochs", "-q", "-f", "bochsrc", "-rc", "commands"]
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        line, cwd=work, env=os.environ | {"TERM": "vt100"}, stdin=theirs, stdout=theirs, stderr=theirs
    ):
        os.close(theirs)
        said = b""
        with contextlib.suppress(OSError):  # how a terminal reports that its other end has closed
            while chunk := os.read(ours, 4096):
                said = said[-2000:] + chunk
    return said.decode(errors="replace")


def main(program, *arguments):
    if not all(file.exists() for file in (BIOS, VGA, *LOADER)) or not all(
        map(shutil.which, ["bochs", "xorriso"])
    ):
        print("bochs-guest: needs the Debian packages that its README.md lists", file=sys.stderr)
        return UNAVAILABLE
    with tempfile.TemporaryDirectory() as folder:
        make_disc(work := Path(folder), Path(program), arguments)
        (work / "console").touch()
        said = emulate(work)
        console = (work / "console").read_text(errors="replace")
    if not (ended := re.search(r"kill init! exitcode=0x(\w+)", console)):
        return f"bochs-guest: the program did not end:\n{console[-3000:]}\n{said}"
    print(re.sub(r"\[ *\d+\.\d+\] .*\n", "", console), end="")
    return os.waitstatus_to_exitcode(int(ended[1], 16))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
