"""A file is replaced whole and keeps its permissions. Pipes and devices are written through."""

import os
import stat
import subprocess
import sys

import pytest

from scalegp._runtime.files import check_writable, is_stream, replacing


def write(path, content=b"new"):
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "old.csv"
    path.write_bytes(b"old")
    return path


@pytest.fixture
def pipe(tmp_path):
    """A named pipe, and the descriptor of its reader."""
    path = tmp_path / "pipe"
    os.mkfifo(path)
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    yield path, reader
    os.close(reader)


@pytest.mark.parametrize("permissions", [0o600, 0o664, 0o444])
def test_a_file_keeps_its_mode(file, permissions):
    file.chmod(permissions)
    with replacing(file) as temporary:
        temporary.write_bytes(b"new")
        assert mode(temporary) == 0o600
    assert file.read_bytes() == b"new"
    assert mode(file) == permissions


def test_a_new_file_has_the_usual_mode(file):
    write(file.with_name("new.csv"))
    assert mode(file.with_name("new.csv")) == mode(file)


def test_a_link_stays_and_gives_the_ending(file):
    link = file.with_name("link.png")
    link.symlink_to(file)
    with replacing(link) as temporary:
        assert temporary.suffix == ".png"
        temporary.write_bytes(b"new")
    assert link.is_symlink()
    assert file.read_bytes() == b"new"


def test_a_link_into_a_missing_folder_is_refused_early(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "gone" / "file")
    with pytest.raises(FileNotFoundError, match=r"create the folder .*gone"):
        check_writable(tmp_path / "link")


def test_a_pipe_is_written_through(pipe):
    path, reader = pipe
    write(path)
    assert path.is_fifo()
    assert os.read(reader, 10) == b"new"


def test_a_device_is_a_stream():
    assert is_stream(os.devnull)


def test_a_descriptor_is_written_where_it_stands(file):
    link = file.with_name("stdout")
    with file.open("ab", buffering=0) as log:
        link.symlink_to(f"/dev/fd/{log.fileno()}")
        write(link)
        log.write(b"end")
    assert file.read_bytes() == b"oldnewend"


def test_a_failure_leaves_nothing(file, pipe):
    def fail(path):
        with replacing(path) as temporary:
            temporary.write_bytes(b"half")
            raise KeyboardInterrupt

    path, reader = pipe
    for destination in (file, path):
        with pytest.raises(KeyboardInterrupt):
            fail(destination)
    assert file.read_bytes() == b"old"
    assert os.read(reader, 10) == b""
    assert set(file.parent.iterdir()) == {file, path}


def test_the_next_write_clears_a_killed_writers_draft_and_spares_a_live_one(tmp_path):
    path = tmp_path / "map [1].tif"
    code = """
import sys
from scalegp._runtime.files import replacing
with replacing(sys.argv[1]) as temporary:
    temporary.write_bytes(b"theirs")
    print(flush=True)
    input()
"""
    command = [sys.executable, "-c", code, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as killed, subprocess.Popen(command, **pipes) as live:
        killed.stdout.readline()
        live.stdout.readline()
        killed.kill()
        killed.wait()
        assert len(list(tmp_path.iterdir())) == 2
        write(path)
        assert len(list(tmp_path.iterdir())) == 2
        assert path.read_bytes() == b"new"
        live.communicate(b"\n")
    assert path.read_bytes() == b"theirs"
    assert list(tmp_path.iterdir()) == [path]


def test_two_writers_in_one_process_spare_each_other(file):
    with replacing(file) as temporary:
        temporary.write_bytes(b"outer")
        write(file)
    assert file.read_bytes() == b"outer"
