from hypothesis import given
from hypothesis import strategies as st

from data_prep.crawl import url_validation


def test_is_public_address():
    private = (
        "127.0.0.1 10.1.2.3 192.168.0.1 169.254.1.1 100.64.0.1 224.0.0.1 0.0.0.0 ::1 fe80::1 fd00::1 ff02::1"
    )
    embedded = "::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::a00:1 2001::1 2130706433"
    public = "93.184.215.14 2606:2800:21f::1 64:ff9b::5db8:d70e"
    assert not any(map(url_validation.is_public_address, f"{private} {embedded}".split()))
    assert all(map(url_validation.is_public_address, public.split()))


@given(st.text(max_size=30))
def test_parse_url_encodes_once(path):
    url = str(url_validation.parse_url(f"//bücher.example/{path}"))
    assert url.startswith("https://xn--bcher-kva.example/") and url.isascii() and " " not in url
    assert str(url_validation.parse_url(url)) == url
