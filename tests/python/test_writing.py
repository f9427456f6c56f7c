"""A file that cannot be written leaves the old one whole."""

import errno
import os

import pytest

from tokenmill._bench.writing import check_can_write, replacing, write_text


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def fill_the_disk(path):
        with replacing(path) as file:
            file.write(b"ne")
            raise OSError(errno.ENOSPC, "No space left on device")

    report = tmp_path / "report.json"
    report.write_text("old")
    for path in (report, tmp_path / "new.json"):
        check_can_write(path)
        with pytest.raises(OSError, match=f"No space .*{path.name}"):
            fill_the_disk(path)
    assert (list(tmp_path.iterdir()), report.read_text()) == ([report], "old")


def test_a_link_and_the_permissions_stay(tmp_path):
    report, link = tmp_path / "report.json", tmp_path / "latest.json"
    report.write_text("old")
    report.chmod(0o600)
    link.symlink_to(report.name)
    write_text(link, "new")
    assert (link.is_symlink(), report.read_text()) == (True, "new")
    assert report.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_a_folder_is_refused(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_text(pipe, "new")
        assert reader.read() == b"new"
    with pytest.raises(IsADirectoryError):
        check_can_write(tmp_path)
