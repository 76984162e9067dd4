"""Puts paths out of this process's reach, and then becomes the program that follows `--`.

It is run by its path and imports nothing of ours. A process with threads cannot enter a user
namespace, and an undumpable one cannot write its own id maps, so this cannot be done in a fork.

    way=NAME            user-namespace, mount-namespace or landlock
    hide=PATH           hide it, if it is there
    held=DEV:INO:PATH   hide it, and fail unless it is that very file or folder
    pin=PATH            keep it from being renamed or removed
    adopt=PATH          replace it with a copy that this user owns
    report=FD           where to write the errno if the program cannot be run
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes longer to import than all else
import ctypes
import os
import stat
import sys

CANNOT_HIDE, CANNOT_RUN = 125, 127

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC = 1, 32, 1 << 12, 1 << 14
_MS_UNBINDABLE, _MS_PRIVATE, _MS_SLAVE = 1 << 17, 1 << 18, 1 << 19
_MNT_DETACH = 2
_PR_SET_NO_NEW_PRIVS = 38
_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _READ_FILE, _TRUNCATE = 1 << 1, 1 << 2, 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # remove, make and move its entries

_libc = ctypes.CDLL(None, use_errno=True)


def main() -> None:
    end = sys.argv.index("--")
    given: dict[str, list[str]] = {
        name: [] for name in ("way", "hide", "held", "pin", "adopt", "report")
    }
    for word in sys.argv[1:end]:
        name, _, value = word.partition("=")
        given[name].append(value)
    try:
        env = _original_environment()
        if given["way"] == ["landlock"]:
            _deny(_find_secrets(given["hide"], given["held"]))
        else:
            _enter_namespace(as_user=given["way"] == ["user-namespace"])
            _cover(_find_secrets(given["hide"], given["held"]), given["pin"], given["adopt"])
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"cannot hide the secrets: {where}{error.strerror}", file=sys.stderr)
        sys.exit(CANNOT_HIDE)
    if argv := sys.argv[end + 1 :]:
        _become(argv, env, [int(number) for number in given["report"]])


def _original_environment() -> dict[bytes, bytes]:
    """Python adds LC_CTYPE to `os.environ` when it starts in the C locale."""
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    return {name: value for name, _, value in entries if name}


def _become(argv: list[str], env: dict[bytes, bytes], reports: list[int]) -> None:
    # Python ignores these two when it starts, and that would outlast the exec.
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    for report in reports:
        os.set_inheritable(report, False)
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        for report in reports:
            os.write(report, str(error.errno).encode())
        print(f"{argv[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(CANNOT_RUN)


def _find_secrets(named: list[str], held: list[str]) -> dict[str, int]:
    """The outermost ones, by real path. All later steps use the handles, which cannot be raced."""
    handles = _open_existing(named, os.O_PATH)
    for entry in held:
        device, inode, path = entry.split(":", 2)
        handles.append(handle := os.open(path, os.O_PATH))
        if (os.fstat(handle).st_dev, os.fstat(handle).st_ino) != (int(device), int(inode)):
            raise OSError(0, "it has just been moved", path)
    found = {os.readlink(_path_of(handle)): handle for handle in handles}
    # A working directory from before the mount would still show what is under it.
    if any(_is_inside(os.getcwd() + "/", path) for path in found):
        raise OSError(0, "the working directory is inside a hidden folder", os.getcwd())
    return {
        path: handle
        for path, handle in found.items()
        if not any(_is_inside(path, other) for other in found)
    }


def _enter_namespace(*, as_user: bool) -> None:
    user, group = os.geteuid(), os.getegid()
    flags = _CLONE_NEWNS | _CLONE_NEWUSER if as_user else _CLONE_NEWNS
    _checked("unshare", _libc.unshare(flags))
    if as_user:
        _write("/proc/self/setgroups", b"deny")
        _write("/proc/self/uid_map", f"{user} {user} 1".encode())
        _write("/proc/self/gid_map", f"{group} {group} 1".encode())
    # The system's later mounts still arrive here, and ours do not leave.
    _mount("", "/", _MS_REC | _MS_SLAVE)


def _cover(secrets: dict[str, int], pins: list[str], adopted: list[str]) -> None:
    """Mounts an empty folder or file, read-only, on each secret."""
    folders = [handle for handle in secrets.values() if _is_folder(handle)]
    files = [handle for handle in secrets.values() if handle not in folders]
    pinned = _open_existing(pins, os.O_PATH | os.O_NOFOLLOW)
    originals = _open_existing(adopted, os.O_RDONLY | os.O_NONBLOCK)

    # What is mounted is prepared in a scratch folder, which the first cover then buries.
    place = os.readlink(_path_of(folders[0])) if folders else "/dev"
    _mount("tmpfs", _path_of(folders[0]) if folders else place, 0, "mode=700")
    scratch = _path_of(os.open(place, os.O_PATH))
    _mount("", scratch, _MS_UNBINDABLE)  # or each pin would copy all the earlier ones
    for handle in pinned:
        _pin(handle, f"{scratch}/{handle}")
    _mount("", scratch, _MS_PRIVATE)
    for handle in originals:
        _write(f"{scratch}/{handle}", os.read(handle, 2**20))
        _mount(f"{scratch}/{handle}", _path_of(handle), _MS_BIND)
    _write(f"{scratch}/empty", b"")
    for handle in files:
        _mount(f"{scratch}/empty", _path_of(handle), _MS_BIND)
    _mount("", scratch, _MS_REMOUNT | _MS_RDONLY)
    if not folders:
        _checked("umount", _libc.umount2(os.fsencode(place), _MNT_DETACH))
    for handle in folders:
        _mount("tmpfs", _path_of(handle), _MS_RDONLY, "mode=555")


def _pin(handle: int, spot: str) -> None:
    """What is a mount point anywhere in a namespace cannot be renamed there.

    Mounting on a second view of it leaves the first as it was, so files still move in and out.
    """
    if _is_folder(handle):
        os.mkdir(spot)
    else:
        _write(spot, b"")
    for _ in range(2):
        _mount(
            _path_of(handle), _path_of(os.open(spot, os.O_PATH | os.O_NOFOLLOW)), _MS_BIND | _MS_REC
        )


def _deny(secrets: dict[str, int]) -> None:
    """Landlock can only allow, so this allows all that lies beside the way to each secret."""
    version = _landlock(_LANDLOCK_CREATE_RULESET, 0, 0, 1)
    if version < 2:
        raise OSError(0, "it would forbid moving files before Linux 5.19", "Landlock")
    on_files = _READ_FILE | _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    on_folders = on_files | _CHANGE_FOLDER
    rules = _landlock(_LANDLOCK_CREATE_RULESET, on_folders.to_bytes(8, sys.byteorder), 8, 0)
    waiting = ["/"]
    while waiting:
        if (path := waiting.pop()) in secrets:
            continue
        if any(_is_inside(secret, path) for secret in secrets):
            waiting += [os.path.join(path, name) for name in os.listdir(path)]
            continue
        for handle in _open_existing([path], os.O_PATH | os.O_NOFOLLOW):
            # A rule on a hard link would hold for the secret too.
            if not any(os.path.sameopenfile(handle, secret) for secret in secrets.values()):
                access = on_folders if _is_folder(handle) else on_files
                rule = access.to_bytes(8, sys.byteorder) + handle.to_bytes(4, sys.byteorder)
                _landlock(_LANDLOCK_ADD_RULE, rules, 1, rule, 0)
            os.close(handle)
    _checked("prctl", _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _landlock(_LANDLOCK_RESTRICT_SELF, rules, 0)


def _open_existing(paths: list[str], flags: int) -> list[int]:
    handles = []
    for path in paths:
        try:
            handles.append(os.open(path, flags))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
    return handles


def _path_of(handle: int) -> str:
    return f"/proc/self/fd/{handle}"


def _is_folder(handle: int) -> bool:
    return stat.S_ISDIR(os.fstat(handle).st_mode)


def _is_inside(path: str, folder: str) -> bool:
    return path.startswith(folder.rstrip("/") + "/")


def _write(path: str, data: bytes) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o444)) as file:
        file.write(data)


def _mount(source: str, target: str, flags: int, options: str = "") -> None:
    paths = os.fsencode(source), os.fsencode(target)
    _checked("mount", _libc.mount(*paths, b"tmpfs", ctypes.c_ulong(flags), options.encode()))


def _landlock(*arguments: int | bytes) -> int:
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    return _checked("Landlock", _libc.syscall(*words))


def _checked(call: str, result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), call)
    return result


if __name__ == "__main__":
    main()
