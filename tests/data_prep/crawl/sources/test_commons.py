import json

from data_prep.crawl.sources import open_source
from data_prep.crawl.sources.base import HttpResponse
from tests.support.fake_downloads import (
    make_search_results,
)
from tests.support.fake_web import (
    list_bodies,
    read_stored_images,
    run_crawl,
)


def test_commons_prefers_files_that_depict_the_class(fake_web, tmp_directory):
    text_matches = make_search_results("cat", 4) + make_search_results("gizmo", 3, first_seed=10)
    depicting = make_search_results("cat", 2, first_seed=4, depicts="Q146")
    server = fake_web.start_server(text_matches + depicting)
    server.entity_ids = {"Cat": "Q146"}
    run_crawl(tmp_directory, ["cat", "gizmo"], "commons", per_class=3)
    assert read_stored_images(tmp_directory, "cat") == list_bodies([*depicting, text_matches[0]])
    assert len(read_stored_images(tmp_directory, "gizmo")) == 3
    assert server.entity_lookups == [["cat", "gizmo"]]
    assert not server.violations


def test_parse_entity_response_follows_redirects_and_skips_ambiguous_titles():
    titles = ["dogs", "crane", "forklift tine", "gizmo"]
    content = {
        "normalized": [{"from": title, "to": title.capitalize()} for title in titles],
        "redirects": [
            {"from": "Dogs", "to": "Dog"},
            {"from": "Forklift tine", "to": "Forklift", "tofragment": "Components"},
        ],
        "pages": [
            {"title": "Dog", "pageprops": {"wikibase_item": "Q144"}},
            {"title": "Crane", "pageprops": {"disambiguation": "", "wikibase_item": "Q1"}},
            {"title": "Forklift", "pageprops": {"wikibase_item": "Q2"}},
            {"title": "Gizmo", "missing": True},
        ],
    }
    response = HttpResponse(200, {}, json.dumps({"query": content}))
    entity_ids = open_source("commons:http://127.0.0.1:9").parse_entity_response(response, titles)
    assert entity_ids == {"dogs": "Q144", "crane": "", "forklift tine": "", "gizmo": ""}
