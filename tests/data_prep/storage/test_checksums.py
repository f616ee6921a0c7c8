import pytest

from data_prep.storage import checksums

DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-9],
    "zeroed range": lambda content: content[:20] + bytes(8) + content[28:],
    "all zeros": lambda content: bytes(len(content)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_read_verified_bytes_detects_damage(tmp_directory, damage):
    path = tmp_directory / "entry"
    checksums.write_verified_bytes(path, bytes(range(1, 99)))
    assert checksums.read_verified_bytes(str(path)) == bytes(range(1, 99))
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert checksums.read_verified_bytes(str(path)) is None
