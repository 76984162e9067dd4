"""Runs a command as it would run elsewhere: `python as_user.py [OPTION...] -- COMMAND...`.

Whatever it mounts is in a namespace of its own.

    ordinary            as an unprivileged user, if we are root
    bind=SOURCE:TARGET  with a folder mounted read-only, as a container's secret is
    no-namespaces       with what Docker's default seccomp profile refuses
    no-landlock         on a kernel without Landlock
"""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path

USER, EXTRA_GROUP = 1, 54321  # ssh wants a user with a name, and every system has this one
UNSHARE_AND_MOUNT = {"x86_64": (272, 165), "aarch64": (97, 40)}
NEWNS, NEWUSER = 0x20000, 0x10000000
RDONLY, REMOUNT, BIND, REC, PRIVATE = 1, 32, 1 << 12, 1 << 14, 1 << 18
libc = ctypes.CDLL(None, use_errno=True)


def check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(source, target, flags):
    check(libc.mount(os.fsencode(source), os.fsencode(target), b"tmpfs", flags, b"mode=755"))


def enter_namespace():
    user, group = os.getuid(), os.getgid()
    check(libc.unshare(NEWNS | NEWUSER if user else NEWNS))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    mount("", "/", REC | PRIVATE)


def show_to_everyone(folders):
    """Python may be installed in root's home. That is replaced by a folder with nothing else."""
    handles = {folder: os.open(folder, os.O_PATH) for folder in folders}
    for folder, handle in handles.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & 0o001:
                mount("tmpfs", parent, 0)
        if not folder.exists():
            folder.mkdir(parents=True)
            mount(f"/proc/self/fd/{handle}", folder, BIND | REC)


def bind_read_only(source, target):
    mount(source, target, BIND)
    locked = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    mount("", target, REMOUNT | BIND | RDONLY | locked)


def refuse(calls):
    program = struct.pack("HBBI", 0x20, 0, 0, 0)
    for number, error in calls.items():
        program += struct.pack("HBBI", 0x15, 0, 1, number)
        program += struct.pack("HBBI", 0x06, 0, 0, 0x50000 | error)
    program += struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000)
    buffer = ctypes.create_string_buffer(program)
    check(libc.prctl(38, 1, 0, 0, 0))
    check(libc.prctl(22, 2, struct.pack("HP", len(program) // 8, ctypes.addressof(buffer)), 0, 0))


def main():
    end = sys.argv.index("--")
    options, command = sys.argv[1:end], sys.argv[end + 1 :]
    binds = [word[5:].split(":") for word in options if word.startswith("bind=")]
    changes_user = "ordinary" in options and os.getuid() == 0
    if binds or changes_user:
        enter_namespace()
    for source, target in binds:
        bind_read_only(source, target)
    if changes_user:
        os.umask(0o022)
        project = Path(__file__).parent.parent
        show_to_everyone([Path(path).resolve() for path in (sys.base_prefix, project, sys.prefix)])
        os.setgroups([EXTRA_GROUP])
        os.setgid(USER)
        os.setuid(USER)
    refused = {}
    if "no-namespaces" in options:
        refused |= dict.fromkeys(UNSHARE_AND_MOUNT[platform.machine()], errno.EPERM)
    if "no-landlock" in options:
        refused[444] = errno.ENOSYS
    if refused:
        refuse(refused)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
