import pytest

from data_prep.crawl import licences
from data_prep.errors import UserError


def test_normalize_licence_code():
    names = ["CC BY-SA 4.0", "cc-by-nc-nd-2.0-de", "CC0", "pd", "Public domain", "GFDL"]
    expected = ["by-sa", "by-nc-nd", "cc0", "pdm", "pdm", "GFDL"]
    assert list(map(licences.normalize_licence_code, names)) == expected


def test_resolve_allowed_licences_intersects_groups():
    assert licences.resolve_allowed_licences(["commercial", "Modification"]) == ("by", "by-sa", "cc0", "pdm")
    with pytest.raises(UserError, match="unknown licence"):
        licences.resolve_allowed_licences(["free"])
