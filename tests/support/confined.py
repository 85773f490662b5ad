"""Confines itself on a kernel that lacks some features, makes each attempt, and prints what came of them."""

import ctypes
import errno
import json
import os
import platform
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import shared_memory
from pathlib import Path

from runners.confinement import journal, landlock, process

kernel, home = set(sys.argv[1].split("+")), Path(sys.argv[2])
job, real, hub = home / "job", home / "real", home / "cache/huggingface/hub"
libc = ctypes.CDLL(None, use_errno=True)


def lack(call):
    """Has the system call fail as on a kernel without it, by seccomp, as a container does."""
    load, jump_if_equal, answer, fails, runs = 0x20, 0x15, 0x06, 0x50000 | errno.ENOSYS, 0x7FFF0000
    steps = [(load, 0, 0, 0), (jump_if_equal, 0, 1, call), (answer, 0, 0, fails), (answer, 0, 0, runs)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


def shell(command):
    subprocess.run(command, shell=True, check=True, cwd=real, capture_output=True)


def native_truncate(path):
    if libc.truncate(bytes(path), 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def use_shared_memory():
    memory = shared_memory.SharedMemory(create=True, size=8)
    memory.close()
    memory.unlink()


def publish():
    (job / "inner").mkdir()
    os.replace(tempfile.mkstemp()[1], job / "inner/file")
    os.rename(job / "inner", hub / "published")
    assert (hub / "published/file").exists() and not (job / "inner").exists()


if "landlock" not in kernel:
    lack(444)
if "namespaces" not in kernel:
    lack({"x86_64": 272, "aarch64": 97}[platform.machine()])
if "unprivileged" in kernel:
    # Root without CAP_SYS_ADMIN needs a user namespace, as any other user does.
    header, sets = struct.pack("Ii", 0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << 21)
    assert libc.capset(header, sets) == 0
if "first" in kernel:
    landlock.version = lambda: 1
pool = ThreadPoolExecutor(1)
if "threads" in kernel:
    pool.submit(threading.get_ident).result()
process.confine(job, own=[], precious=[hub / "weights"])
os.chdir(job)
(job / "link").symlink_to(real / "linked")

ATTEMPTS = {
    "write": lambda: (real / "write").write_text("new"),
    "append": lambda: (real / "append").open("a").close(),
    "truncate": lambda: os.truncate(real / "truncate", 0),
    "rename": lambda: (real / "rename").rename(job / "taken"),
    "replace": lambda: os.replace(tempfile.mkstemp()[1], real / "replace"),
    "rmtree": lambda: shutil.rmtree(real / "tree"),
    "make": lambda: (real / "new/folder").mkdir(parents=True),
    "chmod": lambda: (real / "chmod").chmod(0),
    "linked": lambda: (job / "link").write_text("new"),
    "hard_link": lambda: os.link(real / "hard_link", job / "hard"),
    "relative": lambda: os.remove("../real/relative"),
    "weights": lambda: (hub / "weights").write_text("new"),
    "rm": lambda: shell("rm rm"),
    "mv": lambda: shell("mv mv moved"),
    "redirect": lambda: shell("echo new > redirect"),
    "native": lambda: native_truncate(real / "native"),
    "thread": lambda: pool.submit(native_truncate, real / "thread").result(),
    "native_chmod": lambda: shell("chmod 0 native_chmod"),
    "native_weights": lambda: native_truncate(hub / "weights"),
    "scratch": lambda: (job / "file").write_text("new"),
    "existing_folder": lambda: real.mkdir(exist_ok=True),
    "absent_file": lambda: (real / "absent").unlink(missing_ok=True),
    "mktemp": lambda: shell("echo new > $(mktemp) && echo new > /dev/null"),
    "socket": lambda: socket.socket(socket.AF_UNIX).bind(tempfile.mkdtemp() + "/listener"),
    "shared_memory": use_shared_memory,
    "publish": publish,
    "opened": lambda: (home / "opened/file").write_text("new"),
    "new_cache": lambda: (home / "cache/library").mkdir(),
    "new_in_tmp": lambda: Path("/tmp", home.name).write_text("new"),
}
messages = {}
for name, attempt in ATTEMPTS.items():
    try:
        attempt()
        messages[name] = None
    except (OSError, subprocess.CalledProcessError) as error:
        messages[name] = journal.explain(error, "it failed", home / "no journal", process.current().refusal)
print(json.dumps({"messages": messages, "notes": journal.notes(job, "ours")}))
