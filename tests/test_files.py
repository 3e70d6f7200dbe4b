"""Replacing files and folders: what is kept, and what a killed process leaves."""

import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import graphrt as rt
from graphrt.files import new_folder, replacing, updating, writing

KINDS = pytest.mark.parametrize("drafting", [replacing, new_folder, updating])


def fill(draft, text):
    (draft / "part" if draft.is_dir() else draft).write_text(text)


def content(path):
    return (path / "part" if path.is_dir() else path).read_text()


def hidden(folder):
    return {path.name for path in folder.rglob(".*")}


def killed_while_drafting(drafting, path):
    if not (child := os.fork()):
        try:
            with drafting(path) as draft:
                fill(draft, "half")
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL


@KINDS
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_next_run_removes_an_abandoned_draft_and_nothing_else(tmp_path, drafting):
    for name in (".out.202401011230", ".out.swp", ".out.0123456789ab.graphrt-draft"):
        (tmp_path / name).write_text("precious")
    (folder := tmp_path / ".out.ba9876543210.graphrt-draft").mkdir()
    (folder / "draft").write_text("precious")
    killed_while_drafting(replacing, tmp_path / "other")
    others = hidden(tmp_path)
    killed_while_drafting(drafting, tmp_path / "out")
    assert len(hidden(tmp_path) - others) == 1
    with drafting(tmp_path / "out") as draft:
        fill(draft, "whole")
    assert hidden(tmp_path) == others and content(tmp_path / "out") == "whole"


@KINDS
def test_a_live_draft_outlasts_another_run(tmp_path, drafting):
    with drafting(tmp_path / "out") as draft:
        fill(draft, "slow")
        with pytest.raises(ZeroDivisionError), drafting(tmp_path / "out"):
            raise ZeroDivisionError
    assert content(tmp_path / "out") == "slow" and not hidden(tmp_path)


def test_writers_may_race(tmp_path):
    def write(number):
        with writing(tmp_path / "out") as file:
            file.write(b"%03d" % number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(200)))
    assert len(content(tmp_path / "out")) == 3 and not hidden(tmp_path)


@pytest.mark.parametrize("mode", [0o664, 0o600, 0o777])
@pytest.mark.parametrize("drafting", [replacing, updating])
def test_a_replaced_file_keeps_its_mode_and_owner(tmp_path, drafting, mode):
    (path := tmp_path / "part").write_text("old")
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    path.chmod(mode)
    os.utime(path, (0, 0))
    with drafting(path if drafting is replacing else tmp_path) as draft:
        fill(draft, "new")
        assert stat.S_IMODE(draft.parent.stat().st_mode) == 0o700
    status = path.stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (mode, *owner)
    assert path.read_text() == "new" and status.st_mtime > 0


@pytest.mark.parametrize("name", ["/dev/fd/{}", "/proc/self/fd/{}", "/proc/thread-self/fd/{}"])
@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_an_open_file_is_written_where_its_owner_left_off(tmp_path, name, mode):
    with (tmp_path / "log").open(mode, buffering=0) as log:
        if not (path := Path(name.format(log.fileno()))).exists():
            pytest.skip(f"this system has no {path.parent}")
        (tmp_path / "link").symlink_to(path)
        log.write(b"a")
        with writing(path) as file:
            file.write(b"b")
        with replacing(tmp_path / "link") as draft:
            draft.write_text("c")
        log.write(b"d")
    assert (tmp_path / "log").read_text() == "abcd"


@pytest.mark.parametrize("drafting", [writing, replacing, new_folder, updating])
def test_a_loop_of_links_is_refused(tmp_path, drafting):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(rt.InputError, match="levels of symbolic links"):
        drafting(tmp_path / "loop").__enter__()


def test_a_link_stays_and_a_name_may_be_as_long_as_any(tmp_path):
    (tmp_path / "link").symlink_to(name := "語" * 85)
    with writing(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / name).read_text() == "new" and (tmp_path / "link").is_symlink()


def test_a_draft_is_not_taken_for_that_of_a_name_that_begins_alike(tmp_path):
    killed_while_drafting(replacing, tmp_path / f"{'a' * 60}-1")
    drafts = hidden(tmp_path)
    with replacing(tmp_path / f"{'a' * 60}-2") as draft:
        fill(draft, "whole")
    assert hidden(tmp_path) == drafts != set()
