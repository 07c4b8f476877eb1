import pytest

from tapster.proxy.builds.archives import unpack
from tapster.proxy.builds.errors import BuildFailed
from tests.support.archives import tar_of, zip_of


@pytest.mark.parametrize(
    "data",
    [
        tar_of(("top/../../escaped", b"x")),
        tar_of(("/escaped", b"x")),
        tar_of(("top/link", ".."), ("top/link/escaped", b"x")),
        tar_of(("top/link", "/tmp")),
        zip_of(("../escaped", b"x")),
        zip_of(("..\\escaped", b"x")),
        zip_of(("C:escaped", b"x")),
        tar_of(("top/cut", bytes(range(256)) * 999))[:-40],
    ],
    ids=range(8),
)
def test_an_archive_that_reaches_outside_its_folder_or_is_cut_is_refused(tmp_path, data):
    archive = tmp_path / ("a.zip" if data[:2] == b"PK" else "a.tar.gz")
    archive.write_bytes(data)

    with pytest.raises(BuildFailed):
        unpack(archive, tmp_path / "deep/inside")
    assert not list(tmp_path.rglob("*escaped"))
