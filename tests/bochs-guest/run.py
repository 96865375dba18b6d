"""Runs pytest in Bochs. See README.md."""

import argparse
import contextlib
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import intelgemm._core

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "bochs-guest"
FIRMWARE = {
    "bios": Path("/usr/share/bochs/BIOS-bochs-latest"),
    "vga": Path("/usr/share/vgabios/vgabios.bin"),
    "isolinux": Path("/usr/lib/ISOLINUX/isolinux.bin"),
    "ldlinux": Path("/usr/lib/syslinux/modules/bios/ldlinux.c32"),
}
UNAVAILABLE = 77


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
        shutil.move(next(work.glob("linux/boot/vmlinuz-*")), CACHE / "new").replace(image)
    return image


def distribution_files(name):
    distribution = metadata.distribution(name)
    yield from (Path(os.path.normpath(file.locate())) for file in distribution.files)
    for requirement in map(Requirement, distribution.requires or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield from distribution_files(requirement.name)


def guest_files(added):
    library, unused = Path(sysconfig.get_path("stdlib")), {"test", "tests", "site-packages", "idlelib"}
    files = {Path(sys.executable).resolve(), Path(intelgemm._core.__file__), *added}
    for folder, folders, names in os.walk(library):
        folders[:] = [name for name in folders if name not in unused and not name.startswith("config-")]
        files.update(Path(folder, name) for name in names if ".opt-" not in name)
    for name in ("numpy", "ml_dtypes", "pytest", "hypothesis"):
        files.update(file for file in distribution_files(name) if "tests" not in file.parts[-4:])
    files.update(
        [
            ROOT / "pyproject.toml",
            *(ROOT / "tests").rglob("*.py"),
            *Path(intelgemm.__file__).parent.rglob("*.py"),
        ]
    )
    binaries = [file for file in files if ".so" in file.suffixes or file == Path(sys.executable).resolve()]
    linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    files.update(Path(os.path.normpath(path)) for path in re.findall(r"(/\S+) \(0x", linked))
    return {file for file in files if file.is_file()}


def write_archive(path, contents):
    """An initramfs, in cpio's "newc" format. Times are kept so that .pyc files stay valid."""
    folders = {folder: None for file in contents for folder in file.parents}
    with path.open("wb") as archive:
        for name, source in [*sorted((folders | contents).items()), (Path("TRAILER!!!"), b"")]:
            data = source.read_bytes() if isinstance(source, Path) else source or b""
            mode, time = (
                0o40755 if source is None else 0o100755,
                int(source.stat().st_mtime) if isinstance(source, Path) else 0,
            )
            label = (str(name).lstrip("/") or ".").encode() + b"\0"
            fields = 0, mode, 0, 0, 1, time, len(data), 0, 0, 0, 0, len(label), 0
            for part in (b"070701" + b"".join(b"%08x" % field for field in fields) + label, data):
                archive.write(part + bytes(-len(part) % 4))


def prepare(work, args):
    python = Path(sys.executable).resolve()
    paths = [Path(intelgemm.__file__).parents[1], sysconfig.get_path("purelib")]
    environment = {"PYTHONPATH": ":".join(map(str, paths)), "OPENBLAS_NUM_THREADS": "1", "HOME": "/tmp"}
    emulator = output("sh", ROOT / "tests/xeon-emulator/build").strip()
    environment |= {"LD_PRELOAD": emulator, "XEON_EMULATOR_ACTIVE": "1", "OPENBLAS_CORETYPE": "Haswell"}
    command = [
        str(python),
        "-m",
        "pytest",
        "-q",
        "--color=no",
        "-p",
        "no:cacheprovider",
        *args.pytest_arguments,
    ]
    contents = {file: file for file in guest_files([Path(emulator), *map(Path.resolve, args.add)])} | {
        Path("/init"): f"#!{python} -S\n{(HERE / 'init.py').read_text()}".encode(),
        Path("/job.json"): json.dumps(
            {"command": command, "folder": str(ROOT), "environment": environment}
        ).encode(),
    }
    (disc := work / "disc").mkdir()
    write_archive(disc / "initrd", contents)
    for file in (kernel(work), FIRMWARE["isolinux"], FIRMWARE["ldlinux"]):
        shutil.copy(file, disc)
    # Bochs describes these features wrongly. A panic ends it by a triple fault.
    options = "clearcpuid=fsrm,xsaves,xsavec,pku panic=-1 reboot=t"
    options += " console=ttyS0,115200 quiet mitigations=off cryptomgr.notests"
    (disc / "isolinux.cfg").write_text(
        f"default linux\nlabel linux\nkernel vmlinuz\nappend initrd=initrd {options}\n"
    )
    boot = ["-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table"]
    output("xorriso", "-as", "mkisofs", *boot, "-o", "boot.iso", "disc", folder=work)
    (work / "bochsrc").write_text(f"""
        cpu: model={args.cpu}, ips=400000000, ignore_bad_msrs=1, reset_on_triple_fault=0
        memory: guest=2048, host=2048
        romimage: file={FIRMWARE["bios"]}
        vgaromimage: file={FIRMWARE["vga"]}
        ata0-master: type=cdrom, path=boot.iso, status=inserted
        boot: cdrom
        com1: enabled=1, mode=file, dev=console
        display_library: term
        speaker: enabled=0
        log: log
        panic: action=fatal
        error: action=ignore
    """)


def emulate(work, timeout):
    """Returns what Bochs itself says. Its display needs a terminal, and its debugger a first command."""
    (work / "commands").write_text("continue\nquit\n")
    line = ["timeout", "-s", "KILL", str(timeout), "bochs", "-q", "-f", "bochsrc", "-rc", "commands"]
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        line, cwd=work, env=os.environ | {"TERM": "vt100"}, stdin=theirs, stdout=theirs, stderr=theirs
    ):
        os.close(theirs)
        said = b""
        with contextlib.suppress(OSError):  # how a terminal reports that its other end has closed
            while chunk := os.read(ours, 4096):
                said = said[-4096:] + chunk
    return said.decode(errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", default="corei7_icelake_u")
    parser.add_argument("--add", type=Path, action="append", default=[], metavar="FILE")
    parser.add_argument("--timeout", type=int, default=900, metavar="SECONDS")
    parser.add_argument("pytest_arguments", nargs="*")
    args = parser.parse_args()
    if not all(file.exists() for file in FIRMWARE.values()) or not all(
        map(shutil.which, ["bochs", "xorriso"])
    ):
        print("bochs-guest: needs the Debian packages that its README.md lists", file=sys.stderr)
        return UNAVAILABLE
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        prepare(work := Path(folder), args)
        (work / "console").touch()
        said = emulate(work, args.timeout)
        print(console := (work / "console").read_text(errors="replace"))
    if status := re.search(r"bochs-guest: status (-?\d+)", console):
        return int(status[1])
    return f"bochs-guest: the guest ended without a status:\n{said[-2000:]}"


if __name__ == "__main__":
    sys.exit(main())
