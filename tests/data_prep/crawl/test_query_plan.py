from tests.support.fake_downloads import make_search_results
from tests.support.fake_web import read_manifest_rows, run_crawl


def test_sentence_is_shortened_until_it_has_results(fake_web, tmp_directory):
    server = fake_web.start_server(
        make_search_results("bird", 2)
        + make_search_results("black bird", 2, first_seed=2)
        + make_search_results("black bird pond", 1, first_seed=4)
    )
    run_crawl(tmp_directory, "bird=a black and white bird swimming in a pond.", per_class=2)
    assert [call["q"] for call in server.search_calls] == [
        "bird",
        "black white bird swimming pond",
        "black white bird pond",
        "black white bird",
        "black bird",
    ]
    titles_by_query = {row["query"]: row["title"] for row in read_manifest_rows(tmp_directory)}
    assert titles_by_query == {"bird": "bird", "black bird": "black bird pond"}
