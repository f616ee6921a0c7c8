import pytest
from yarl import URL

from data_prep.crawl.http_session import ProxySelector
from data_prep.errors import UserError
from tests.support.fake_proxy import start_fake_proxy
from tests.support.fake_web import run_crawl


def test_select_proxy_follows_scheme_and_no_proxy(fake_web, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", ".direct.test, localhost:8443")
    selector = ProxySelector()
    for url in ("https://images.test/a.jpg", "https://localhost:9"):
        assert selector.select_proxy(URL(url)) == URL("http://proxy.test:3128")
    for url in ("http://images.test", "https://a.direct.test", "https://localhost:8443"):
        assert selector.select_proxy(URL(url)) is None


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        ("http://user:proxy-password@", "HTTP 403 from the proxy; check HTTPS_PROXY"),
        ("http://user:wrong-password@", "HTTP 407 from the proxy; check HTTPS_PROXY"),
        ("socks5://user:proxy-password@", "HTTPS_PROXY is not an HTTP proxy"),
    ],
)
def test_https_search_reports_proxy_error_without_password(
    fake_web, tmp_directory, monkeypatch, prefix, message
):
    server = fake_web.start_server()
    with start_fake_proxy() as proxy, pytest.raises(UserError, match=message) as error:
        monkeypatch.setenv("HTTPS_PROXY", prefix + proxy.url.rpartition("@")[2])
        run_crawl(tmp_directory, sources=f"searxng:https://127.0.0.1:{server.port}")
    assert proxy.requests == [("CONNECT", f"127.0.0.1:{server.port}")] * prefix.startswith("http")
    assert "password" not in str(error.value)
